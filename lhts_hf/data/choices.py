"""The choices of a multiple-choice question, in the layouts that people publish them in."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

from .report import shorten
from .values import as_texts, unpacked

# "A)", "(A)", "[a]", "A:" or "A. " before a choice. "A.M." and "1.5" have no label.
_LABEL = re.compile(
    r"\s*(?:[(\[\uff08]?([A-Za-z]|\d{1,2}) ?[)\]\uff09\u3001\uff0e]|([A-Z])[.:](?![A-Z]\.)|([a-z]|\d{1,2})[.:]\s)\s*"
)
_SERIES = (list(ascii_uppercase), [str(number) for number in range(1, 27)])


def as_choices(value: object) -> dict[str, str]:
    """Each choice's text under the source's own label, or else its letter. An empty cell has no choices."""
    value = unpacked(value)
    if not isinstance(value, Mapping | list | tuple) and not any(as_texts(value)):
        return {}
    labels = []
    items = value
    if isinstance(value, Mapping):
        labels = as_texts(value.get("label") or []) if "text" in value else list(map(str, value))
        items = value["text"] if "text" in value else list(value.values())
    elif isinstance(value, list | tuple) and all(isinstance(item, Mapping) and "text" in item for item in value):
        labels = [str(item["label"]) for item in value if "label" in item]
        items = [item["text"] for item in value]
    if not isinstance(items, list | tuple) or len(items) == 1 or len(items) > len(ascii_uppercase):
        raise ValueError(f'must be a list of 2 to 26 choices, such as ["red", "blue"], not {shorten(value)}')
    texts = [", ".join(as_texts(item)) for item in items]
    while own := _own_labels(texts):  # some files have them twice
        labels = labels or own
        texts = [without_label(text) for text in texts]
    return dict(zip(labels if len(set(labels)) == len(texts) else ascii_uppercase, texts, strict=False))


def _own_labels(texts: list[str]) -> list[str]:
    """The labels that the choices begin with, if all do so in order, and the choices do not need them."""
    matches = [_LABEL.match(text) for text in texts if text]
    labels = [match[match.lastindex or 0].upper() if match else "" for match in matches]
    rests = [without_label(text) for text in texts if text]
    if not any(rests) or not any(labels == series[: len(labels)] for series in _SERIES):
        return []
    refer_to_statements = labels[0].isdigit() and len(set(rests)) < len(rests)  # "(1) only", "(2) only"
    return [] if refer_to_statements else labels


def without_label(text: str) -> str:
    match = _LABEL.match(text)
    return text[match.end() :] if match else text


def are_listed(choices: list[str], question: str) -> bool:
    """Whether the question's own text shows every choice already, after its letter."""
    return all(
        re.search(rf"(?<!\w){letter} ?[).:\]]\s*{re.escape(choice)}", question) if choice in question else False
        for letter, choice in zip(ascii_uppercase, choices, strict=False)
    )
