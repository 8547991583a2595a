"""Scores of short answers, and of the confidence in them."""

import re
from collections import Counter

import numpy as np

from ..evaluation.intervals import Estimate, from_leave_one_out

_BINS = 10


def _words(text: str) -> list[str]:
    """As in SQuAD: no case, punctuation or articles."""
    return [word for word in re.sub(r"[^\w\s]", "", text.lower()).split() if word not in ("a", "an", "the")]


def exact_match(output: str, answers: list[str]) -> float:
    return float(any(_words(output) == _words(answer) for answer in answers))


def f1(output: str, answers: list[str]) -> float:
    found, scores = Counter(_words(output)), []
    for wanted in (Counter(_words(answer)) for answer in answers):
        scores.append(2 * (found & wanted).total() / max(1, found.total() + wanted.total()))
    return max(scores)


def calibration_error(confidences: np.ndarray, correct: np.ndarray) -> float:
    """The expected calibration error over 10 bins of equal size."""
    gaps = (correct - confidences)[np.argsort(confidences, kind="stable")]
    return float(sum(abs(part.sum()) for part in np.array_split(gaps, _BINS)) / len(gaps))


def calibration_interval(confidences: np.ndarray, correct: np.ndarray) -> Estimate | None:
    without = [calibration_error(np.delete(confidences, i), np.delete(correct, i)) for i in range(len(correct))]
    return from_leave_one_out(calibration_error(confidences, correct), np.array(without))
