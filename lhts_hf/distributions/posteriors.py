"""Weighted likelihoods, and the posteriors and the variational objective that come from tempering them."""

import math
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from ..options import check_whole, one_temperature

LogDensity = Callable[[Tensor], Tensor]


def weighted_log_likelihood(log_likelihoods: Tensor, weights: ArrayLike) -> Tensor:
    """The sum over the last axis of weight times log-likelihood. Weight 2 counts a datum twice, and 0 drops it."""
    weights = torch.as_tensor(weights, dtype=log_likelihoods.dtype, device=log_likelihoods.device)
    if weights.ndim and weights.shape != log_likelihoods.shape[-weights.ndim :]:
        raise ValueError(
            f"The weights have shape {tuple(weights.shape)} and the log-likelihoods {tuple(log_likelihoods.shape)}. "
            "Give one weight, or one for each datum along the last axis."
        )
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("The weights must be finite and 0 or more.")
    return (weights * log_likelihoods.masked_fill((weights == 0) & ~log_likelihoods.isfinite(), 0)).sum(-1)


def _posterior(log_likelihood: LogDensity, prior: Distribution, data_power: float, prior_power: float) -> LogDensity:
    shape = prior.batch_shape + prior.event_shape

    def log_density(parameters: ArrayLike) -> Tensor:
        parameters = torch.as_tensor(parameters)
        if parameters.shape != shape:
            raise ValueError(
                f"The parameters have shape {tuple(parameters.shape)}, and a draw from the prior {tuple(shape)}. Give "
                "one point at a time."
            )
        if prior.support is not None and not prior.support.check(parameters).all():  # a sampler proposes such points
            return torch.tensor(-torch.inf, dtype=torch.result_type(parameters, 1.0), device=parameters.device)
        return data_power * log_likelihood(parameters).sum() + prior_power * prior.log_prob(parameters).sum()

    return log_density


def tempered_posterior(log_likelihood: LogDensity, prior: Distribution, temperature: float) -> LogDensity:
    """A function from parameters to log-likelihood / T + log prior. What `log_likelihood` returns is summed."""
    return _posterior(log_likelihood, prior, 1 / one_temperature("temperature", temperature), 1)


def cold_posterior(log_likelihood: LogDensity, prior: Distribution, temperature: float) -> LogDensity:
    """A function from parameters to (log-likelihood + log prior) / T. What `log_likelihood` returns is summed."""
    power = 1 / one_temperature("temperature", temperature)
    return _posterior(log_likelihood, prior, power, power)


def gibbs_posterior(loss: LogDensity, prior: Distribution, temperature: float) -> LogDensity:
    """A function from parameters to -loss / T + log prior. What `loss` returns is summed."""
    return _posterior(loss, prior, -1 / one_temperature("temperature", temperature), 1)


def variational_objective(
    log_likelihood: LogDensity, approximation: Distribution, prior: Distribution, kl_weight: float, num_samples: int = 1
) -> Tensor:
    """An unbiased, differentiable estimate of E[log-likelihood] - kl_weight * KL(approximation || prior).

    It is highest at the tempered posterior with T = kl_weight. The KL is exact where torch has a formula for it.
    """
    check_whole("num_samples", num_samples, 1)
    if not 0 <= kl_weight < math.inf:
        raise ValueError(f"`kl_weight` must be finite and 0 or more, not {kl_weight!r}.")
    if not approximation.has_rsample:
        raise TypeError(f"{type(approximation).__name__} has no `rsample`, so the gradient would be wrong.")
    if approximation.batch_shape + approximation.event_shape != prior.batch_shape + prior.event_shape:
        raise ValueError("Draws from the approximation and from the prior differ in shape. Use `prior.expand`.")
    draws = approximation.rsample((num_samples,))
    try:
        divergence = kl_divergence(approximation, prior).sum()
    except NotImplementedError:
        divergence = (approximation.log_prob(draws).sum() - prior.log_prob(draws).sum()) / num_samples
    return torch.stack([log_likelihood(draw).sum() for draw in draws]).mean() - kl_weight * divergence
