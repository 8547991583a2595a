"""A classifier's calibration temperature (Guo et al., 2017)."""

import math

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from torch import Tensor

from ..options import check_whole, one_temperature

_WIDEST = math.log(1e6)  # the search covers this factor on either side of the logits' own scale


def _checked(logits: ArrayLike, labels: ArrayLike) -> tuple[Tensor, Tensor]:
    logits = torch.as_tensor(logits).detach().cpu().double()
    labels = torch.as_tensor(labels).cpu()
    if logits.ndim == 1 or logits.shape[1:] == (1,):
        logits = torch.stack([torch.zeros(len(logits)).double(), logits.flatten()], 1)
    if logits.ndim != 2 or labels.shape != logits.shape[:1] or not len(labels):
        raise ValueError(
            f"The logits have shape {tuple(logits.shape)} and the labels {tuple(labels.shape)}. Give (examples, "
            "classes) and (examples,), or one logit an example for two classes."
        )
    if not ((labels == labels.long()) & (labels >= 0) & (labels < logits.shape[1])).all():
        raise ValueError(f"The labels must be whole numbers from 0 to {logits.shape[1] - 1}. Leave out other examples.")
    labels = labels.long()
    if (logits.isnan() | logits.isposinf()).any() or logits.gather(1, labels[:, None]).isneginf().any():
        raise ValueError("The logits must be finite, or -inf for a class that is not the label.")
    return logits - logits.amax(1, keepdim=True), labels


def fit_calibration_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The T at which softmax(logits / T) gives held-out labels the highest likelihood."""
    logits, labels = _checked(logits, labels)
    finite = logits.nan_to_num(neginf=0)
    own = logits.gather(1, labels[:, None])[:, 0]
    if not own.any():
        raise ValueError(
            "Every example is classified correctly, so the likelihood rises without end as T falls. Fit on held-out "
            "data that has some errors."
        )

    def slope(log_temperature: float) -> float:
        """The derivative of the log loss in 1/T, in which that loss is convex."""
        return float((((logits / math.exp(log_temperature)).softmax(1) * finite).sum(1) - own).mean())

    low, high = (math.log(-float(finite.mean())) + side * _WIDEST for side in (-1, 1))
    if slope(high) >= 0:
        raise ValueError("The logits do no better than chance, so the best T is infinite. Check the labels' order.")
    while slope(low) <= 0:
        low -= _WIDEST
    return math.exp(brentq(slope, low, high))


def calibration_error(confidences: np.ndarray, correct: np.ndarray, bins: int = 10) -> float:
    """The expected calibration error, over bins that hold equally many examples."""
    gaps = (correct - confidences)[np.argsort(confidences, kind="stable")]
    return float(sum(abs(part.sum()) for part in np.array_split(gaps, bins)) / len(gaps))


def reliability_plot(logits: ArrayLike, labels: ArrayLike, temperature: float, bins: int = 10) -> Figure:
    """Accuracy against confidence, before and after dividing by T, in bins that hold equally many examples."""
    logits, labels = _checked(logits, labels)
    check_whole("bins", bins, 1)
    figure = Figure(figsize=(4.6, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color="#555555", linewidth=1)
    for value, color in {1: "#0072b2", one_temperature("temperature", temperature): "#d55e00"}.items():
        confidence, predicted = (logits / value).softmax(1).max(1)
        rows = torch.stack([confidence, (predicted == labels).double()], 1)[confidence.argsort(stable=True)]
        groups = rows.tensor_split(min(bins, len(rows)))
        error = calibration_error(rows[:, 0].numpy(), rows[:, 1].numpy(), bins)
        points = torch.stack([group.mean(0) for group in groups])
        axes.plot(*points.T, "o-", color=color, label=f"T = {value:.3g}, calibration error {error:.3f}")
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.legend(loc="upper left")
    return figure
