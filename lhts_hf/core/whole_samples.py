"""One importance weight for each whole sample (Eq. 5 to 7 of the paper), for models that have no tokens."""

import warnings

import torch
from torch import Tensor

from .weights import clipped_weights

_LOW_EFFECTIVE_SHARE = 0.02


def sample_weights(log_probs: Tensor, temperature: float, clip: float, baseline: Tensor | float) -> Tensor:
    """exp(min((1/T - 1) * (log p - baseline), clip)). The baseline is the mean of log p."""
    return clipped_weights((1 / temperature - 1) * (log_probs.double() - baseline), clip)


def weighted_sum(weights: Tensor, losses: Tensor) -> Tensor:
    """Each sample's loss times its own weight. Shapes must agree: (B, 1) times (B,) would weight all alike."""
    if weights.shape != losses.shape:
        raise ValueError(
            f"The weights have shape {tuple(weights.shape)} and the losses {tuple(losses.shape)}. Give one of each "
            "for every sample, summed over that sample's dimensions."
        )
    return (weights.to(losses.device) * losses).sum()


def effective_share(weights: Tensor) -> float:
    """The effective sample size as a share of all samples: 1 for equal weights."""
    weights = weights.double()
    return float(weights.mean().square() / weights.square().mean().clamp(min=torch.finfo(torch.float64).tiny))


def warn_if_collapsed(share: float) -> None:
    if share < _LOW_EFFECTIVE_SHARE:
        warnings.warn(
            f"The effective sample size is {share:.1%} of the samples, so a few decide the result. Bring the "
            "temperature closer to 1, or lower `log_weight_clip`.",
            stacklevel=3,
        )
