"""Reading replies' answers with no right answer at hand, as a vote needs."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from .choices import read_letter, read_truth
from .numbers import last_number
from .texts import normalised

MARKERS = ("number", "choice", "text", "contains", "math")


def _narrowed(text: str | None, pattern: str | None) -> str | None:
    if text is None or not pattern:
        return text
    matches = list(re.finditer(pattern, text))
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]) if matches else None


def _read(text: str, marker: str | Callable[..., Any], choices: Sequence[str]) -> str | None:
    if marker in ("number", "math"):
        found = last_number(text)
        return None if found is None else str(found)
    if marker == "choice":
        return read_letter(text, choices) or read_truth(text)
    return normalised(text) or None


def read_answers(
    texts: Sequence[str | None],
    marker: str | Callable[..., Any] | None,
    pattern: str | None = None,
    choices: Sequence[str] = (),
) -> list[str | None]:
    """Each reply's answer. Equal answers are the same string, and None abstains."""
    texts = [_narrowed(text, pattern) for text in texts]
    if marker is None:
        has_numbers = 2 * sum(last_number(text or "") is not None for text in texts) > len(texts)
        marker = "choice" if choices else "number" if has_numbers else "text"
    return [None if text is None else _read(text, marker, choices) for text in texts]
