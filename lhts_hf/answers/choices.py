"""Reading which choice a reply makes. A reply that names several and settles on none has made no choice."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from .numbers import boxed
from .texts import contains, normalised

TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
UNLISTED_LETTERS = "ABCDEFGHIJ"  # where the choices are part of the question's text
_STATEMENT = re.compile(r"\b(?:answer|(?:correct|best|right) (?:choice|option))\b(?: is| would be|\s*:)[\s:]*", re.I)
# "A" and "I" before a word are English, unless that word shows them to be a label.
_LETTER = r"(?![AI] (?!is\b|because\b|and\b|or\b)[a-z0-9]|I['\u2019])([A-Z])(?![\w-]|\.\w)"


def _conclusions(reply: str) -> list[str]:
    """The places to look for a choice, surest first."""
    plain = re.sub(r"\\text\w*|[*`$]", "", reply)
    stated = [plain[match.end() :] for match in _STATEMENT.finditer(plain)]
    return [text.strip(" \n{}") for text in (boxed(plain), *reversed(stated), plain) if text]


def _named(text: str, choices: Sequence[str]) -> list[int]:
    """The choices whose text is in `text`, without those that are only a part of another that is."""
    found = [index for index, choice in enumerate(choices) if choice and contains(text, choice)]
    longer = {i: [j for j in found if normalised(choices[j]) != normalised(choices[i])] for i in found}
    return [i for i in found if not any(contains(choices[j], choices[i]) for j in longer[i])]


def read_letter(reply: str, choices: Sequence[str]) -> str | None:
    letters = ascii_uppercase[: len(choices)] or UNLISTED_LETTERS
    for text in _conclusions(reply):
        line = text.partition("\n")[0]
        if len(same := [i for i, c in enumerate(choices) if c.casefold() == line.rstrip(".").casefold()]) == 1:
            return letters[same[0]]
        opening = re.match(rf"(?i:option |choice )?[(\[]?(?:{_LETTER}|([a-z])(?:[)\]]|\.?$))", line)
        is_list = len(set(re.findall(r"^\(?([A-Z])[.)] ", text, re.M))) > 1
        is_hedged = re.match(r"\W*[A-Z]\W*(?:,|/| or | and )\W*[A-Z]\b(?! [a-z])", line)
        if opening and not is_list and not is_hedged and (letter := (opening[1] or opening[2]).upper()) in letters:
            return letter
        mentioned = {letter for letter in re.findall(rf"(?<![\w.°-]){_LETTER}", text) if letter in letters}
        sentence = re.split(r"(?<=[.!?])\s", line)[0]
        for found in ({letters[i] for i in _named(part, choices)} for part in (sentence, text)):
            if len(found) == 1 and not is_list and not is_hedged:
                return found.pop()
        if len(mentioned) == 1:
            return mentioned.pop()
    return None


def read_truth(reply: str) -> str | None:
    """Yes or no. The "no" of "no doubt" is no answer."""
    word = r"\b(yes|true|false|no(?![ -]\w))\b"
    for text in _conclusions(reply.lower()):
        text = re.sub(r"\bnot (true|false)\b", lambda match: "false" if match[1] == "true" else "true", text)
        text = re.sub(r"\b(?:yes or no|true or false)\b", "", text)
        if opening := re.match(rf"\W*(?:{word}|(no) (?:it|they|he|she|there|you|i|we|because|the)\b)", text):
            return TRUTHS[opening[1] or opening[2]]
        if len(found := {TRUTHS[said] for said in re.findall(word, text)}) == 1:
            return found.pop()
    return None
