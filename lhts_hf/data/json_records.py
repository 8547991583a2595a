"""Read JSON and JSON Lines one row at a time, keeping line numbers and the spelling of numbers."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from .columns import MAX_ROW_CHARS, OWN_NAMES, Record, Wanted
from .decoding import BLOCK_BYTES, open_text
from .report import Report, shorten

_TOO_DEEP = "nested deeper than the limit of 100 levels. Flatten the row."
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


class SpelledFloat(float):
    """A number whose `str` is as the file wrote it: 1.50, not 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number

    def __str__(self) -> str:
        return self.spelling


def read_json(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    """Yield the items of a top-level array, or else each top-level value."""
    with open_text(path, report) as file:
        window = _Window(file, path)
        in_array = window.take("[")
        last_line = 0
        while True:
            start = window.peek()
            if not in_array:
                yield from ((f"{path}, line {blank}", None) for blank in range(last_line + 1, window.line))
            if not start or (in_array and start == "]"):
                break
            where = window.where
            value = window.value()
            if not isinstance(value, dict | str | None):
                raise ValueError(f'{where}: a row must be an object such as {{"text": "..."}}, not {shorten(value)}.')
            is_first = not last_line and not in_array
            last_line = window.line
            if is_first and not window.peek() and (key := _wrapper_key(value, wanted)):
                yield from ((f"{path}, item {n} of {key!r}", item) for n, item in enumerate(value[key], 1))  # type: ignore[index]
            else:
                yield where, value
            if not window.take(",") and in_array and window.peek() not in ("]", ""):
                raise ValueError(f"{window.where}: invalid JSON. Add the missing comma between two rows.")
        if in_array and not window.take("]"):
            raise ValueError(f"{window.where}: the file ends before the array's closing ]. It may be cut short.")
        if window.peek():
            raise ValueError(f"{window.where}: more follows the array. Write one array of rows, or an object a line.")


def _wrapper_key(value: object, wanted: Wanted) -> str | None:
    """Find the rows in a file such as {"version": 1, "data": [{"text": ...}, ...]}."""
    if not isinstance(value, dict):
        return None
    keys = [key for key, rows in value.items() if isinstance(rows, list) and any(isinstance(r, dict) for r in rows)]
    if len(keys) != 1 or not all(isinstance(row, dict | None) for row in value[keys[0]]):
        return None
    # {"conversations": [...]} is one row if it holds messages, and a wrapper if it holds rows.
    is_row = wanted.fit(value) and (
        wanted.text_column
        or Wanted(any_of=OWN_NAMES).fit(value)
        or not any(wanted.fit(r or {}) for r in value[keys[0]])
    )
    return None if is_row else keys[0]


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(row := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {shorten(key)} appears twice in one object. Remove one.")
    return row


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(_depth, items), default=0)


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys,
    parse_float=SpelledFloat,
    parse_constant=lambda name: None if name == "NaN" else SpelledFloat(name),
)


class _Window:
    """The unread part of a file's text, from which the standard decoder takes one value at a time."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file = file
        self.path = path
        self.line = 1
        self.text = ""
        self.at = 0

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self._move_to(len(self.text))
            if not self._grow():
                return ""
        self._move_to(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                if self.text.count("[", self.at, end) + self.text.count("{", self.at, end) > 100 < _depth(value):
                    raise ValueError(_TOO_DEEP)
                self._move_to(end)
                return value
            except json.JSONDecodeError as error:
                # An error at the window's edge may only mean that the rest of the row is not read yet.
                if not ((error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16) and self._grow()):
                    cause = f"{error.msg.removesuffix(' at')} at {shorten(self.text[error.pos : error.pos + 20])}"
                    raise ValueError(f"{self.where}: invalid JSON ({cause}). Correct or remove the row.") from None
            except (RecursionError, ValueError) as error:
                raise ValueError(f"{self.where}: {error if isinstance(error, ValueError) else _TOO_DEEP}") from None

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def _grow(self) -> bool:
        """Double the unread text, so that retrying a long row costs linear time in all."""
        unread = len(self.text) - self.at
        if unread >= MAX_ROW_CHARS:
            remedy = "Split it into several rows, written as JSON Lines or as a top-level array."
            raise ValueError(f"{self.where}: this value is over the limit of {MAX_ROW_CHARS:,} characters. {remedy}")
        if more := self.file.read(min(max(unread, BLOCK_BYTES), MAX_ROW_CHARS - unread)):
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)
