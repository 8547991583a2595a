"""From draws to figures with intervals."""

from collections import Counter

import numpy as np

from .intervals import Estimate, by_prompt, from_leave_one_out, mean, ratio
from .metrics import ngrams, repeats
from .samplers import Draws


def distinct_interval(tokens: list[list[int]], prompts: int, n: int) -> Estimate | None:
    """Distinct n-grams over the first output of each prompt, so that samplers are compared on as many outputs."""
    grams = [ngrams(row, n) for row in tokens[:: len(tokens) // prompts]]
    owners = Counter(gram for row in grams for gram in set(row))
    only_here = np.array([sum(owners[gram] == 1 for gram in set(row)) for row in grams])
    sizes = np.array([len(row) for row in grams])
    with np.errstate(divide="ignore", invalid="ignore"):
        return from_leave_one_out(len(owners) / sizes.sum(), (len(owners) - only_here) / (sizes.sum() - sizes))


def text_columns(draws: Draws, prompts: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The numerator and denominator of each per-token figure, for each prompt."""
    lengths = by_prompt([len(row) for row in draws.tokens], prompts)
    columns = {"log_likelihood": (by_prompt(draws.log_probs, prompts), lengths)}
    if draws.entropies:
        columns["entropy"] = (by_prompt(draws.entropies, prompts), lengths)
    for n in (1, 4):
        repeated, total = zip(*(repeats(row, n) for row in draws.tokens), strict=True)
        columns[f"repetition_{n}"] = (by_prompt(repeated, prompts), by_prompt(total, prompts))
    return columns


def text_figures(draws: Draws, prompts: int) -> dict[str, Estimate | None]:
    columns = text_columns(draws, prompts)
    return {
        "entropy": None,
        **{name: ratio(*pair) for name, pair in columns.items()},
        "distinct_2": distinct_interval(draws.tokens, prompts, 2),
        "length": mean(columns["log_likelihood"][1]),
    }
