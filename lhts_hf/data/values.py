"""Check and convert the value of one cell.

The errors here read like "must be text", and `converted` puts the row and the column in front.
"""

import ast
import datetime
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from .columns import MAX_ROW_CHARS, Row
from .report import listing, shorten

MAX_NESTING = 60  # Arrow refuses a type that is nested 64 deep
_TOO_DEEP = f"has lists or objects nested more than {MAX_NESTING} deep. Flatten it, or remove the row"
_CONTAINERS = (dict, list, tuple)
_Value = TypeVar("_Value")
# The pieces of a printed list or mapping: a quoted text, NumPy's dtype, a call such as "array(", a word, or one sign.
_PIECE = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*+dtype=[\w'<>|]+|[^\s'"\[\]{}(),:]++\(?|\S""", re.DOTALL
)
_CALL = re.compile(r"(?:array|list|np\.\w+)\(")
_SPAN_KEYS = {"text", "answer_start", "answer_end", "start", "end", "value"}  # of a mapping that only wraps a text


def check_nesting(record: Row, where: str) -> None:
    """Refuse a record whose lists and objects lie so deep in each other that Arrow or a template would fail on it."""
    for name, value in record.items():
        if isinstance(value, _CONTAINERS) and _is_too_deep(value):
            raise ValueError(f"{where}: column {name!r} {_TOO_DEEP}.")


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, level))):
            return False
        nested = {id(item): item for item in level if isinstance(item, _CONTAINERS)}
        level = [item for part in nested.values() for item in (part.values() if isinstance(part, dict) else part)]
    return True


def converted(record: Row, name: str, convert: Callable[[Any], _Value], where: str) -> _Value:
    """Convert one column's value with `convert`, and put the row and the column into any error."""
    try:
        return convert(record[name])
    except RecursionError:  # a table's cell may spell any depth
        raise ValueError(f"{where}: column {name!r} {_TOO_DEEP}.") from None
    except ValueError as error:
        raise ValueError(f"{where}: column {name!r} {error}. Columns found: {listing(record)}.") from None


def as_text(value: object) -> str:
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


def as_texts(value: object) -> list[str]:
    """Return a value or a list of values as trimmed texts.

    SQuAD's and TriviaQA's mappings give the texts that they hold. Any other mapping, or a list of them such as tool
    calls, gives its JSON.
    """
    if _wraps_texts(value) and isinstance(value, Mapping):
        return as_texts([value[key] for key in ("text", "value", "aliases") if key in value])
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, Mapping) and not _wraps_texts(item) for item in items):
        return [json.dumps(as_json(value), ensure_ascii=False)]
    if isinstance(value, list | tuple):
        return [text for item in value for text in as_texts(item)]
    if value is Ellipsis:
        raise ValueError("holds a list that was shortened with '...' when it was saved; save it as JSON Lines")
    return [("yes" if value else "no") if isinstance(value, bool) else as_text(value).strip()]


def _wraps_texts(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return ("text" in value or "value" in value) and (set(value) <= _SPAN_KEYS or "aliases" in value)


def unpacked(value: object) -> object:
    """Parse a cell that spells a list or mapping, as JSON or as Python or NumPy print it. Other values are kept."""
    if not isinstance(value, str) or value.lstrip()[:1] + value.rstrip()[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    pieces = [""]
    for piece in _PIECE.findall(value):
        if piece[0] == "," and piece != ",":  # a dtype
            continue
        if pieces[-1] not in "[{(,:" and piece not in "]}),:":  # NumPy puts no commas between items
            pieces.append(",")
        pieces.append("(" if _CALL.fullmatch(piece) else "None" if piece == "nan" else piece)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("error")  # an unknown escape, as in "\sqrt", shows that Python did not print this
        parsed = ast.literal_eval("".join(pieces))
        return parsed if isinstance(parsed, list | dict) else value
    return value


def from_cell(value: object, expected: str) -> object:
    """Parse the list or mapping that a table's cell spells. Values that are not text stay as they are."""
    value = unpacked(value)
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(f"must be {expected}, written as JSON, not {shorten(value)}") from None


def as_list(value: object, expected: str) -> list[object]:
    value = from_cell(value, expected)
    if not isinstance(value, list | tuple | None):
        raise ValueError(f"must be {expected}, not {shorten(value)}")
    return list(value or [])


def as_integers(value: object, what: str, allowed: range, also: int = 0) -> list[int]:
    items = as_list(value, f"a list of {what}")
    numbers = [item for item in items if type(item) is int and item in allowed]
    if len(numbers) == len(items):  # the usual case, which needs no conversion
        return numbers
    numbers = []
    for item in items:
        is_digits = isinstance(item, str) and re.fullmatch(r"\s*-?\d{1,10}\s*", item)
        is_mask_value = len(allowed) == 2 and item in (0, 1)  # such as True or 1.0
        if (is_digits or is_mask_value) and isinstance(item, str | int | float):
            item = int(item)
        if type(item) is not int or (item not in allowed and item != also):
            raise ValueError(f"must hold {what}, not {shorten(item)}")
        numbers.append(item)
    return numbers


def as_temperature(value: object) -> float | None:
    """Return a row's own T, or None for a blank cell."""
    is_blank = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_blank else unicodedata.normalize("NFKC", str(value)).strip()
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
        raise ValueError(f"needs T above 0, not {shorten(value)}; write a plain number above zero, such as 0.9")
    return number


def as_json(value: object) -> object:
    """Copy a value into JSON's types, so that a template sees the same from a file as from Python."""
    if _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    try:
        return json.loads(json.dumps(value, default=_json_form, ensure_ascii=False).encode())
    except (TypeError, UnicodeError) as error:
        raise ValueError(f"must hold only what JSON can ({error})") from None


def _json_form(value: object) -> object:
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")
