"""Check and convert the value of one column. A ValueError's message continues "column 'name' ..."."""

import datetime
import json
import math
import re

from .columns import MAX_ROW_CHARS
from .report import shorten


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


def from_cell(value: object, expected: str) -> object:
    """Parse the JSON that a table's cell holds in place of a list or a mapping. Other values stay as they are."""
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
    numbers = []
    for item in as_list(value, f"a list of {what}"):
        is_digits = isinstance(item, str) and re.fullmatch(r"\s*-?\d{1,10}\s*", item)
        is_mask_value = len(allowed) == 2 and item in (0, 1)  # such as True or 1.0
        if (is_digits or is_mask_value) and isinstance(item, str | int | float):
            item = int(item)
        if type(item) is not int or (item not in allowed and item != also):
            raise ValueError(f"must hold {what}, not {shorten(item)}")
        numbers.append(item)
    return numbers


def as_temperature(value: object) -> float | None:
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
        raise ValueError(f"needs T above 0, not {shorten(value)}; write a plain number above zero, such as 0.9")
    return number


def as_json(value: object) -> object:
    """A copy made only of JSON's types, so that a template sees the same whether it came from a file or from Python."""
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
