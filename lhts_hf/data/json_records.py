"""Read JSON and JSON Lines one row at a time, keeping line numbers and the spelling of numbers."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .columns import MAX_ROW_CHARS, Record, Row, has_content_column
from .decoding import read_chunks
from .report import Report, shorten

MAX_NESTING = 100
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(path: Path, text_column: str | None, report: Report) -> Iterator[Record]:
    """Yield the items of a top-level array, or else each top-level value."""
    stream = _Stream(path, report)
    in_array = stream.peek() == "["
    if in_array:
        stream.advance(1)
    last_line = 0
    while (start := stream.peek()) and not (in_array and start == "]"):
        if not in_array:
            yield from ((f"{path}, line {blank}", None) for blank in range(last_line + 1, stream.line))
        where, is_first = stream.where, last_line == 0
        value = stream.value()
        if value is not None and start not in '{"':
            raise ValueError(f'{where}: a row must be an object such as {{"text": "..."}}, not {shorten(value)}.')
        last_line = stream.line
        following = stream.peek()
        if following == ",":
            stream.advance(1)
        elif in_array and following not in ("]", ""):
            raise ValueError(f"{stream.where}: invalid JSON. Add the missing comma between two rows.")
        if is_first and not in_array and not following and (key := _wrapper_key(value, text_column)):
            yield from ((f"{path}, item {n} of {key!r}", item) for n, item in enumerate(value[key], 1))
        else:
            yield where, value
    if not in_array:
        yield from ((f"{path}, line {blank}", None) for blank in range(last_line + 1, stream.line))
        return
    if not start:
        raise ValueError(f"{stream.where}: the file ends before the array's closing ]. It may be cut short.")
    stream.advance(1)
    if stream.peek():
        raise ValueError(f"{stream.where}: more follows the array. Write one array of rows, or one object per line.")


def _wrapper_key(value: Any, text_column: str | None) -> str | None:
    """Find the rows in a file such as {"version": 1, "data": [{"text": ...}, ...]}."""
    if not isinstance(value, dict) or has_content_column(value, text_column):
        return None
    keys = [key for key, rows in value.items() if isinstance(rows, list) and any(isinstance(r, dict) for r in rows)]
    is_rows = len(keys) == 1 and all(isinstance(row, dict | None) for row in value[keys[0]])
    return keys[0] if is_rows else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {shorten(key)} appears twice in one object. Remove one.")
    return row


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True


class _Stream:
    """A sliding window over a file, from which the standard decoder takes one value at a time."""

    def __init__(self, path: Path, report: Report) -> None:
        self.line = 1
        self._path = path
        self._chunks = read_chunks(path, report)
        self._text = ""
        self._at = 0
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_unique_keys,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda name: None if name == "NaN" else name,
        )

    @property
    def where(self) -> str:
        return f"{self._path}, line {self.line}"

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self.advance(space.end() - self._at if space else 0)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        too_deep = f"nested deeper than the limit of {MAX_NESTING} levels. Flatten the row."
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # An error at the window's edge may only mean that the rest of the row is not read yet.
                if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16:
                    self._check_size(len(self._text))
                    if self._grow():
                        continue
                line = self.line + self._text.count("\n", self._at, error.pos)
                raise ValueError(
                    f"{self.where}: invalid JSON in the row that starts here ({error.msg.removesuffix(' at')} on line "
                    f"{line}, at {shorten(self._text[error.pos : error.pos + 20])}). Correct or remove the row."
                ) from None
            except RecursionError:
                raise ValueError(f"{self.where}: {too_deep}") from None
            except ValueError as error:
                raise ValueError(f"{self.where}: {error}") from None
        self._check_size(end)
        if sum(self._text.count(bracket, self._at, end) for bracket in "[{") > MAX_NESTING and _is_too_deep(value):
            raise ValueError(f"{self.where}: {too_deep}")
        self.advance(end - self._at)
        return value

    def _check_size(self, end: int) -> None:
        if end - self._at > MAX_ROW_CHARS:
            raise ValueError(
                f"{self.where}: this JSON value is longer than the limit of {MAX_ROW_CHARS:,} characters. "
                "Split it into several rows, written as JSON Lines or as a top-level array."
            )

    def _grow(self) -> bool:
        """Double the unread text, so that retrying a long row costs linear time in all."""
        parts = [self._text[self._at :]]
        missing = min(len(parts[0]), MAX_ROW_CHARS - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            missing -= len(chunk)
            if missing < 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1
