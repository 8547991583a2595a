"""A reward for chat under the rules in each prompt's row: `forbidden`, `min_words`, `max_words`, `required`."""

import math
import re
from collections.abc import Mapping
from typing import Any


def has_word(text: str, word: str) -> bool:
    """Longer forms of the word count too, so no continuation can take a match back."""
    return re.search(rf"\b{re.escape(word)}", text, re.IGNORECASE) is not None


def reward(text: str, finished: bool, row: Mapping[str, Any]) -> float:
    forbidden = row.get("forbidden") or []
    forbidden = forbidden.replace(",", " ").split() if isinstance(forbidden, str) else forbidden  # a CSV cell is text
    if any(has_word(text, word) for word in forbidden) or len(text.split()) > float(row.get("max_words") or math.inf):
        return -math.inf
    if finished and len(text.split()) < float(row.get("min_words") or 0):
        return -math.inf
    if row.get("required") and not has_word(text, row["required"]):
        return -math.inf if finished else -3.0  # until the end, this only favours the drafts that have the word
    return 0.0
