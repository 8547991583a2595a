"""Comparing short answers as text."""

import re
import unicodedata

_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # scripts that put no spaces between words
_ARTICLES = ("a", "an", "the")


def words(text: str) -> list[str]:
    """As in SQuAD: no case, punctuation or articles."""
    return [word for word in re.sub(r"[^\w\s]", "", text.lower()).split() if word not in _ARTICLES]


def normalised(text: str) -> str:
    """`words` as one text. A number keeps its point and its sign, and an answer such as "A" or "+" is not lost."""
    text = unicodedata.normalize("NFKC", text).casefold()
    spelled = re.sub(r"(?<=\d)[./:](?=\d)", "_", re.sub(r"(?<!\w)-(?=\d)", "_", text))
    kept = "".join(f"_{ord(char):x}" if unicodedata.category(char)[0] == "M" else char for char in spelled)
    return " ".join(words(_UNSPACED.sub(r" \g<0> ", kept))) or text.strip().rstrip(".") or text.strip()


def contains(text: str, part: str) -> bool:
    """Whether `part` is in `text` as whole words, where a hyphen or an apostrophe may end a word."""
    wanted = f" {normalised(part)} "
    parted = re.sub(r"(?<=[^\W\d])[-'\u2019\u2013\u2014/]", " ", text)
    return any(wanted in f" {normalised(version)} " for version in (text, parted))
