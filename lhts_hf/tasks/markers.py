"""Marking a reply against a question's answers."""

import inspect
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from ..answers.choices import TRUTHS, UNLISTED_LETTERS, read_letter, read_truth
from ..answers.numbers import last_number, only_number, same_number
from ..answers.texts import contains, normalised
from ..data.questions import Question
from ..data.report import shorten
from ..extras import import_extra


class Mark(NamedTuple):
    score: float  # from 0 to 1
    answer: str | None  # what the reply says, found without the right answer. Votes count equal ones.


Rule = Callable[[str, Question], Mark]


def _number(reply: str, question: Question) -> Mark:
    wanted = [value for value in map(last_number, question.answers) if value is not None]
    if not wanted:
        raise ValueError(f"the answer {shorten(question.answers[0])} has no number. Correct it, or change --marker.")
    found = last_number(reply)
    if found is None:
        return Mark(0, None)
    is_decimal = found.denominator > 1 and abs(found) < 10**9
    return Mark(
        any(same_number(found, value) for value in wanted), f"{float(found):.12g}" if is_decimal else str(found)
    )


def _truth(answer: str) -> str | None:
    return {**TRUTHS, "1": "yes", "0": "no"}.get(answer.lower().rstrip("."))


def _letter(answer: str) -> str | None:
    letter = answer.strip("().").upper()
    return letter if len(letter) == 1 and letter.isalpha() else None


def _choice(reply: str, question: Question) -> Mark:
    if all(wanted := [_letter(answer) for answer in question.answers]):
        found = read_letter(reply, question.choices)
    elif all(wanted := [_truth(answer) for answer in question.answers]):
        found = read_truth(reply)
    else:
        raise ValueError(f"the answer {shorten(question.answers[0])} is no letter, yes or no. Give --choices_column.")
    return Mark(found in wanted, found)


def _text(reply: str, question: Question) -> Mark:
    return Mark(normalised(reply) in map(normalised, question.answers), normalised(reply) or None)


def _contains(reply: str, question: Question) -> Mark:
    return Mark(any(contains(reply, answer) for answer in question.answers), normalised(reply) or None)


def _math(reply: str, question: Question) -> Mark:
    return Mark(*import_extra("answers.mathematics").compare(reply, question.answers))


_RULES: dict[str, Rule] = {"number": _number, "choice": _choice, "text": _text, "contains": _contains, "math": _math}


def _own_rule(name: str) -> Rule:
    """The user's `function(reply, answers)`, which may take the row as a third argument."""
    place, _, attribute = name.rpartition(":")
    try:
        function = runpy.run_path(place)[attribute] if place.endswith(".py") else resolve_name(name)
        count = 3 if len(inspect.signature(function).parameters) > 2 else 2
    except Exception as error:  # the user's code can fail in any way
        raise ValueError(
            f"--marker {name} could not be loaded ({error!r}). Give file.py:name or module:name."
        ) from error

    def rule(reply: str, question: Question) -> Mark:
        try:
            result = function(*(reply, list(question.answers), dict(question.record))[:count])
        except Exception as error:
            raise ValueError(f"{name}(reply, answers) failed on the reply {shorten(reply)}: {error!r}.") from error
        score, answer = (
            result if isinstance(result, tuple) and len(result) == 2 else (result, normalised(reply) or None)
        )
        if not isinstance(score, Real | np.bool_) or not 0 <= float(score) <= 1:
            raise ValueError(f"{name} must return True, False or a score from 0 to 1, not {shorten(result)}.")
        return Mark(float(score), None if answer is None else str(answer))

    return rule


def _fitting_rule(questions: Sequence[Question]) -> str:
    answers = [answer for question in questions for answer in question.answers]
    if all(answer.lower().rstrip(".") in TRUTHS for answer in answers):
        return "choice"
    if all(q.choices or all((_letter(a) or "?") in UNLISTED_LETTERS for a in q.answers) for q in questions):
        return "choice"
    if all(any(only_number(answer) is not None for answer in question.answers) for question in questions):
        return "number"
    return "math" if any(re.search(r"\\(?:boxed|[dt]?frac|sqrt|pi)\b", answer) for answer in answers) else "text"


@dataclass
class Marker:
    name: str
    rule: Rule
    pattern: str | None = None

    @classmethod
    def fitting(cls, questions: Sequence[Question], name: str | None = None, pattern: str | None = None) -> "Marker":
        """The marker of this name, or the one that suits the answers. It is tried on every question at once."""
        name = name or _fitting_rule([cls("", _text, pattern)._narrowed(question) for question in questions])
        marker = cls(name, _RULES.get(name) or _own_rule(name), pattern)
        for question in questions:
            marker._apply(question.answers[0], question)
        return marker

    def _match(self, text: str) -> str | None:
        if not self.pattern:
            return text
        matches = list(re.finditer(self.pattern, text))
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]) if matches else None

    def _narrowed(self, question: Question) -> Question:
        """A worked answer is read by the pattern too, if it has one."""
        return replace(question, answers=[self._match(answer) or answer for answer in question.answers])

    def _apply(self, text: str, question: Question) -> Mark:
        try:
            score, answer = self.rule(text, self._narrowed(question))
        except ValueError as error:
            raise ValueError(f"{question.where}: {error}") from error
        return Mark(float(score), answer)

    def __call__(self, reply: str, question: Question) -> Mark:
        text = self._match(reply.rpartition("</think>")[2].strip())
        return Mark(0.0, None) if text is None else self._apply(text, question)
