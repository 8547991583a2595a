"""p^(1/T) for the families that are closed under powers."""

from collections.abc import Sequence
from functools import singledispatch

import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Distribution,
    Gamma,
    Independent,
    MultivariateNormal,
    Normal,
)


class InformationNormal(MultivariateNormal):
    """The Gaussian with density proportional to exp(x . information - x . precision_matrix x / 2)."""

    def __init__(self, information: Tensor, precision_matrix: Tensor, validate_args: bool | None = None) -> None:
        self.information = information
        mean = torch.cholesky_solve(information[..., None], torch.linalg.cholesky(precision_matrix))
        super().__init__(mean[..., 0], precision_matrix=precision_matrix, validate_args=validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "InformationNormal":
        information = self.information.expand(*batch_shape, *self.event_shape)
        return InformationNormal(information, self.precision_matrix, self._validate_args)


def _exact_logs(probs: Tensor) -> Tensor:
    """The logs, with -inf for a probability of 0. torch takes that as 1e-7, which a high T would make likely."""
    return probs.masked_fill(probs == 0, 1).log().masked_fill(probs == 0, -torch.inf)


def _log_masses(p: Categorical | Bernoulli) -> Tensor:
    """The log probability of each outcome of a Categorical or a Bernoulli, along the last axis."""
    from_probs = p._param is p.__dict__.get("probs")
    if isinstance(p, Categorical):
        return _exact_logs(p.probs) if from_probs else p.logits
    if from_probs:
        return _exact_logs(torch.stack([1 - p.probs, p.probs], -1))
    return torch.nn.functional.logsigmoid(torch.stack([-p.logits, p.logits], -1))


def _concentration(p: Distribution, concentration: Tensor, temperature: Tensor) -> Tensor:
    tempered = (concentration - 1) / temperature + 1
    if (tempered <= 0).any():
        bound = float(1 - concentration.detach().min())
        raise ValueError(
            f"This power of a {type(p).__name__} does not normalise: with a concentration of {1 - bound:g}, it has "
            f"infinite mass at the edge. Use a temperature above {bound:g}."
        )
    return tempered


@singledispatch
def _temper(p: Distribution, temperature: Tensor) -> Distribution:
    raise TypeError(
        f"{type(p).__name__} has no closed form here. Normal, MultivariateNormal, Categorical, Bernoulli, Beta, "
        "Dirichlet and Gamma do, and Independent around them. For any other, use `fit_tempered`."
    )


@_temper.register
def _(p: Normal, temperature: Tensor) -> Normal:
    return Normal(p.loc, p.scale * temperature.sqrt())


@_temper.register
def _(p: MultivariateNormal, temperature: Tensor) -> MultivariateNormal:
    return MultivariateNormal(p.loc, scale_tril=p.scale_tril * temperature.sqrt()[..., None, None])


@_temper.register
def _(p: InformationNormal, temperature: Tensor) -> InformationNormal:
    return InformationNormal(p.information / temperature[..., None], p.precision_matrix / temperature[..., None, None])


@_temper.register
def _(p: Categorical, temperature: Tensor) -> Categorical:
    return Categorical(logits=_scaled(_log_masses(p), temperature))


@_temper.register
def _(p: Bernoulli, temperature: Tensor) -> Bernoulli:
    logits = _scaled(_log_masses(p), temperature).diff()[..., 0]
    return Bernoulli(logits=logits.nan_to_num())  # at an infinite logit, torch's log_prob is NaN


@_temper.register
def _(p: Beta, temperature: Tensor) -> Beta:
    return Beta(_concentration(p, p.concentration1, temperature), _concentration(p, p.concentration0, temperature))


@_temper.register
def _(p: Dirichlet, temperature: Tensor) -> Dirichlet:
    return Dirichlet(_concentration(p, p.concentration, temperature[..., None]))


@_temper.register
def _(p: Gamma, temperature: Tensor) -> Gamma:
    return Gamma(_concentration(p, p.concentration, temperature), p.rate / temperature)


@_temper.register
def _(p: Independent, temperature: Tensor) -> Independent:
    dims = p.reinterpreted_batch_ndims
    return Independent(_temper(p.base_dist, temperature.view((*temperature.shape, *[1] * dims))), dims)


def _scaled(log_masses: Tensor, temperature: Tensor) -> Tensor:
    """Division in which an impossible outcome does not turn the temperature's gradient into NaN."""
    impossible = log_masses.isneginf()
    return (log_masses.masked_fill(impossible, 0) / temperature[..., None]).masked_fill(impossible, -torch.inf)


def _parameter(p: Distribution) -> Tensor:
    """Any tensor that p holds, itself or in a distribution that it is made of."""
    parts = [part for part in vars(p).values() if isinstance(part, Tensor | Distribution)] or [torch.ones(())]
    return parts[0] if isinstance(parts[0], Tensor) else _parameter(parts[0])


def _as_temperature(p: Distribution, temperature: float | Tensor) -> Tensor:
    """A tensor like p's parameters, which broadcasts against its batch shape."""
    if not isinstance(p, Distribution):
        raise TypeError(f"Give a torch.distributions.Distribution, not a {type(p).__name__}.")
    like = _parameter(p)
    values = torch.as_tensor(temperature, dtype=torch.result_type(like, 1.0), device=like.device)
    if temperature is True or not ((values > 0) & values.isfinite()).all():
        raise ValueError(f"`temperature` must hold finite numbers above 0, not {temperature!r}.")
    try:
        torch.broadcast_shapes(values.shape, p.batch_shape)
    except RuntimeError:
        raise ValueError(
            f"`temperature` has shape {tuple(values.shape)}. Give one number, or a shape that broadcasts against the "
            f"batch shape {tuple(p.batch_shape)}."
        ) from None
    return values


def temper(distribution: Distribution, temperature: float | Tensor) -> Distribution:
    """The distribution proportional to p^(1/T), in the same family. It is differentiable, in T too."""
    return _temper(distribution, _as_temperature(distribution, temperature))


def log_normalizer(distribution: Distribution, temperature: float | Tensor) -> Tensor:
    """log Z, where Z is the integral of p^(1/T). The tempered log density is log p / T - log Z."""
    p = distribution
    values = _as_temperature(distribution, temperature)
    if isinstance(p, Independent):
        dims = p.reinterpreted_batch_ndims
        each = log_normalizer(p.base_dist, values.view((*values.shape, *[1] * dims)))
        return each.flatten(-dims).sum(-1) if dims else each
    if isinstance(p, Categorical | Bernoulli):
        return _scaled(_log_masses(p), values).logsumexp(-1)
    tempered = _temper(p, values)
    point = tempered.mean.detach()  # the difference is the same at every point
    return p.log_prob(point) / values - tempered.log_prob(point)
