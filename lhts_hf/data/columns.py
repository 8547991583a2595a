"""Decide which columns of a record matter, and check and convert their values."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Features, List, Value

from .report import Report, listing, normalise, shorten, suggestion

Row = Mapping[str, Any]
# Where a value came from ("train.csv, line 7"), and the value: a mapping of columns, a bare text, or None if blank.
Record = tuple[str, Row | str | None]

MAX_ROW_CHARS = 32_000_000
TEMPERATURE = "long_horizon_temperature"
# In order of preference, for records that hold more than one kind.
KINDS = (("input_ids", "labels"), ("input_ids",), ("messages",), ("prompt", "completion"), ("text",), ("prompt",))
_CONTENT_COLUMNS = ("input_ids", "messages", "prompt", "text")


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader looks for: `text_column`, `any_of` some names, or else those of a kind of row."""

    text_column: str | None = None
    any_of: tuple[str, ...] = ()

    def fit(self, names: Iterable[str]) -> int:
        """Above zero if a table with these column names has what is wanted."""
        wanted = self.any_of or (_CONTENT_COLUMNS if self.text_column is None else (self.text_column,))
        return not {normalise(name[:1000]) for name in names}.isdisjoint(map(normalise, wanted))

    def missing(self, names: Sequence[str], where: str) -> ValueError:
        found = f"Columns found: {listing(name for name in names if name.strip())}."
        if wanted := self.any_of or ([] if self.text_column is None else [self.text_column]):
            either = " or ".join(map(repr, wanted))
            return ValueError(f"{where}: there is no column {either}. {found}{suggestion(wanted[0], names)}")
        return ValueError(
            f"{where}: there is no column named text, prompt, messages or input_ids. {found} "
            "Rename a column, add a header row if there is none, or name the column to use with --text_column."
        )

    def required(self, names: Sequence[str], where: str) -> list[str]:
        """The columns without which a row is of no use."""
        return [] if self.any_of else list(self.choose(names, where, Report()).values())

    def to_read(self, names: Sequence[str], where: str, report: Report) -> list[str]:
        return list(names) if self.any_of else list(self.choose(names, where, report).values())

    def choose(self, names: Sequence[str], where: str, report: Report) -> dict[str, str]:
        """Map each column of the result to the name that it has in the source."""
        if not self.fit(names):
            raise self.missing(names, where)
        present = {normalise(name) for name in names}
        if self.text_column is not None:
            chosen = {"text": find_column(self.text_column, names, where)}
        else:
            kind = next(kind for kind in KINDS if present.issuperset(kind))
            if kind == ("text",) and "prompt" in present:
                raise ValueError(
                    f"{where}: either text or prompt could be meant. Columns found: {listing(names)}. "
                    "Choose one with --text_column, or rename text to completion if it answers the prompt."
                )
            chosen = {column: find_column(column, names, where, exact=False) for column in kind}
            # A prompt beside an unrecognised column is often a completion under another name.
            rivals = present - {TEMPERATURE, ""} if kind == ("prompt",) else present & {*_CONTENT_COLUMNS, "completion"}
            if ignored := sorted(rivals - set(kind)):
                report.note(f"using {listing(kind)} and ignoring {listing(ignored)}.", where)
        if TEMPERATURE in present:
            chosen[TEMPERATURE] = find_column(TEMPERATURE, names, where, exact=False)
        return chosen


def find_column(wanted: str, names: Sequence[str], where: str, exact: bool = True) -> str:
    """The one name that is a spelling of `wanted`. With `exact`, that very spelling wins over others."""
    matches = [name for name in names if normalise(name) == normalise(wanted)]
    if not matches:
        raise Wanted(wanted).missing(names, where)
    if len(matches) > 1 and not (exact and matches.count(wanted) == 1):
        found = f"Columns found: {listing(names)}."
        raise ValueError(f"{where}: {len(matches)} columns could be {wanted!r}. {found} Rename or remove all but one.")
    return wanted if wanted in matches else matches[0]


def clean_rows(records: Iterable[Record], wanted: Wanted, report: Report) -> Iterator[Row]:
    """Yield rows that all have the same columns and types, counting in `report` those left out."""
    names: tuple[str, ...] = ()
    chosen: dict[str, str] = {}
    first: tuple[str, dict[str, type]] | None = None
    for where, record in records:
        if not record:
            report.skip("blank", where)
            continue
        if isinstance(record, str):
            record = {wanted.text_column or "text": record}
        if tuple(record) != names:
            names = tuple(record)
            chosen = wanted.choose(names, where, report)
        row: dict[str, Any] = {}
        for column, name in chosen.items():
            try:
                row[column] = _CONVERTERS[column](record[name])
            except ValueError as error:
                raise ValueError(f"{where}: column {name!r} {error}. Columns found: {listing(names)}.") from None
        if empty := _empty_column(row):
            report.skip("blank" if empty == "text" else f"with an empty {empty}", where)
            continue
        if TEMPERATURE in row and row[TEMPERATURE] is None:
            raise ValueError(f"{where}: {TEMPERATURE} is empty. Give every row a value, or remove the column.")
        if "labels" in row and len(row["labels"]) != len(row["input_ids"]):
            raise ValueError(
                f"{where}: {len(row['labels'])} labels for {len(row['input_ids'])} input_ids. "
                "Give one label per token, with -100 for tokens to leave out."
            )
        shape = {column: type(value) for column, value in row.items()}
        first = first or (where, shape)
        if shape != first[1]:
            raise ValueError(
                f"{where}: this row has {_describe(shape)}, but {first[0]} has {_describe(first[1])}. "
                f"Columns found: {listing(names)}. All rows must be of one kind."
            )
        report.kept += 1
        yield row


def features_of(row: Row) -> Features:
    """The Arrow types of a clean row, and so of all rows from the same source."""
    chat = List({"role": Value("string"), "content": Value("string")})
    fixed = {"input_ids": List(Value("int64")), "labels": List(Value("int64")), TEMPERATURE: Value("float64")}
    return Features({c: fixed.get(c, Value("string") if isinstance(row[c], str) else chat) for c in row})


def _describe(shape: dict[str, type]) -> str:
    return ", ".join(f"{column} ({kind.__name__})" for column, kind in shape.items())


def _empty_column(row: Row) -> str | None:
    """Name the column whose emptiness makes the row useless. A text completion needs no prompt."""
    for column, value in row.items():
        if column in (TEMPERATURE, "labels") or (column == "prompt" and isinstance(row.get("completion"), str)):
            continue
        if not value or (isinstance(value, str) and value.isspace()):
            return column
    return None


def _text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool) or not isinstance(value, str | bytes | int | float):
        raise ValueError(f"must be text, not {shorten(value)}")
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
        if not text.isascii():
            text.encode()
    except UnicodeError as error:
        raise ValueError(f"is not valid Unicode ({error.args[-1]}); remove the broken character") from None
    if len(text) > MAX_ROW_CHARS:
        raise ValueError(f"is longer than the limit of {MAX_ROW_CHARS:,} characters; split it into several rows")
    return text


def _list(value: object, expected: str) -> list[Any]:
    """Return a list as it is, or parse it from the JSON in a table's cell."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise ValueError(f"must be {expected}, written as JSON, not {shorten(value)}") from None
    if value is not None and not isinstance(value, list):
        raise ValueError(f"must be {expected}, not {shorten(value)}")
    return value or []


def _messages(value: object) -> list[Row]:
    messages: list[Row] = []
    for number, message in enumerate(_list(value, "a list of messages"), 1):
        fields = {normalise(key): item for key, item in message.items()} if isinstance(message, dict) else {}
        if fields.get("tool_calls"):
            raise ValueError(f"has tool calls in message {number}, which are not supported; write them as content")
        role = fields.get("role")
        content = fields.get("content")
        if not isinstance(role, str) or not role.strip() or content is None:
            raise ValueError(f"needs a role and a content in message {number}, which is {shorten(message)}")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(_text(part.get("text")) for part in content)
        messages.append({"role": _text(role).strip().lower(), "content": _text(content)})
    return messages


def _text_or_messages(value: object) -> str | list[Row]:
    return _messages(value) if isinstance(value, list) else _text(value)


def _token_ids(value: object, also: int = 0) -> list[int]:
    ids = []
    for item in _list(value, "a list of token ids"):
        try:
            token = int(item) if type(item) in (int, str) else -1
        except ValueError:
            token = -1
        if not 0 <= token < 2**31 and token != also:
            raise ValueError(f"must hold token ids (whole numbers from 0), not {shorten(item)}")
        ids.append(token)
    return ids


def _temperature(value: object) -> float | None:
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    # A decimal comma is taken unless it could be a thousands separator, as in 1,250.
    if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"must be a number above zero, such as 0.9, not {shorten(value)}")
    return number


_CONVERTERS: dict[str, Callable[[object], object]] = {
    "text": _text,
    "prompt": _text_or_messages,
    "completion": _text_or_messages,
    "messages": _messages,
    "input_ids": _token_ids,
    "labels": lambda value: _token_ids(value, also=-100),
    TEMPERATURE: _temperature,
}
