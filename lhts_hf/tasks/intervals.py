"""Intervals for scores from 0 to 1, which stay honest with few questions, and at 0% and 100%.

`groups` numbers each question's group from 0. Groups are independent, and the questions within one need not be.
"""

import numpy as np
from scipy.stats import t as student_t

from ..core.intervals import Estimate

_FEW_GROUPS = 10


def quantile(groups: np.ndarray, comparisons: int = 1) -> float:
    """The standard errors in a 95% margin, which holds for this many `comparisons` at once (Bonferroni)."""
    return float(student_t.ppf(1 - 0.025 / comparisons, max(1, int(groups.max()))))


def _least_clump(groups: np.ndarray, telling: int) -> float:
    """How many questions to assume move together. A few `telling` groups cannot show that whole ones do not."""
    typical_size = float((np.bincount(groups) ** 2).sum()) / len(groups)
    return max(1.0, typical_size * _FEW_GROUPS / max(telling, _FEW_GROUPS))


def share(scores: np.ndarray, groups: np.ndarray) -> Estimate:
    """Wilson's interval, for as many independent questions as the groups are worth."""
    value = float(scores.mean())
    telling = min(np.count_nonzero(np.bincount(groups, part)) for part in (scores, 1 - scores))
    worth = len(scores) / _least_clump(groups, int(telling))
    spread = float((np.bincount(groups, scores - value) ** 2).sum()) / len(scores) ** 2
    if spread > 1e-12:
        worth = min(worth, value * (1 - value) / spread)
    pull = quantile(groups) ** 2 / worth
    centre = (value + pull / 2) / (1 + pull)
    margin = float(np.sqrt(pull * value * (1 - value) + pull**2 / 4)) / (1 + pull)
    error = float(np.sqrt(centre * (1 - centre) / worth))
    low = min(value, max(0.0, centre - margin))
    return {"value": value, "standard_error": error, "low": low, "high": max(value, min(1.0, centre + margin))}


def difference(first: np.ndarray, second: np.ndarray, groups: np.ndarray, comparisons: int = 1) -> Estimate:
    """The paired difference, with one made-up group won and one lost, as large as the real ones that differ.

    For single questions that are right or wrong this is Bonett and Price's interval, with Student's quantile.
    """
    totals = np.bincount(groups, first - second)
    sizes = np.bincount(groups)
    differing = totals[abs(totals) > 1e-12]
    typical_total = float(np.sqrt((differing**2).sum() / max(1, len(differing))))
    made_up = max(typical_total, _least_clump(groups, len(differing)))
    totals = np.append(totals, [made_up, -made_up])
    sizes = np.append(sizes, [made_up, made_up])
    centre = float(totals.sum() / sizes.sum())
    error = float(np.sqrt(((totals - centre * sizes) ** 2).sum()) / sizes.sum())
    margin = quantile(groups, comparisons) * error
    value = float((first - second).mean())
    low = min(value, max(-1.0, centre - margin))
    return {"value": value, "standard_error": error, "low": low, "high": max(value, min(1.0, centre + margin))}
