"""Replies beside their input's columns, as JSON Lines or CSV."""

import csv
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from ..files import Json, writing_into

SUFFIXES = (".jsonl", ".csv")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


def with_own_columns(records: Sequence[Json], added: Sequence[Json]) -> list[Json]:
    """Each record with its added columns. One whose name the input has already gets `lhts_` in front."""
    taken = {str(name).casefold() for record in records for name in record}
    names = {}
    for name in added[0]:
        names[name] = name
        while names[name] in taken:
            names[name] = f"lhts_{names[name]}"
    return [{**record, **{names[name]: own[name] for name in own}} for record, own in zip(records, added, strict=True)]


def _storable(value: object) -> object:
    """JSON has no NaN, and no dates or bytes."""
    if isinstance(value, dict):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _cell(value: object) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    value = _storable(value)
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def write_rows(path: Path, rows: Sequence[Json]) -> None:
    with (
        writing_into(path.parent) as scratch,
        (scratch / path.name).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if path.suffix.lower() == ".csv":
            names = list(dict.fromkeys(name for row in rows for name in row))
            table: list[Sequence[object]] = [names, *([row.get(name) for name in names] for row in rows)]
            csv.writer(file).writerows(map(_cell, line) for line in table)
        else:
            file.writelines(json.dumps(_storable(row), ensure_ascii=False) + "\n" for row in rows)
