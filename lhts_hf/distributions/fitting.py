"""Fitting any likelihood model to p^(1/T), by Eq. 5 to 7 of the paper."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from ..core.statistics import RunningMean
from ..core.whole_samples import effective_share, sample_weights, warn_if_collapsed, weighted_sum
from ..options import check_whole, one_temperature

Density = Any  # whatever has `log_prob` or `elbo`, or returns such a thing when called


def _density(model: Density) -> Density:
    """The model, or what it returns when called, as a module that builds a distribution does."""
    return model() if callable(model) and not (hasattr(model, "log_prob") or hasattr(model, "elbo")) else model


def _log_probs(density: Density, samples: Tensor, name: str) -> Tensor:
    score = getattr(density, "log_prob", None) or getattr(density, "elbo", None)
    if score is None:
        raise TypeError(f"`{name}` needs a method `log_prob` or `elbo`, or must return something with one when called.")
    values = score(samples)
    if values.shape != samples.shape[:1]:
        raise ValueError(
            f"`{name}` scored {len(samples)} samples with shape {tuple(values.shape)}. It must give one number for "
            "each whole sample: sum over the sample's dimensions, as torch.distributions.Independent does."
        )
    return values


def fit_tempered(
    model: nn.Module,
    reference: Density = None,
    *,
    temperature: float,
    steps: int = 1000,
    batch_size: int = 512,
    learning_rate: float = 1e-3,
    log_weight_clip: float = 3.0,
) -> nn.Module:
    """Train `model`, in place, toward reference^(1/T) on fresh weighted samples of the reference. Returns `model`.

    Both have `log_prob(x)` or else `elbo(x)`, with one value a sample, and the reference has `sample(shape)`. Either
    may instead return such an object when called with no arguments. The reference defaults to `model` as it is now.
    Adam's learning rate falls linearly to 0.
    """
    temperature = one_temperature("temperature", temperature)
    check_whole("steps", steps, 1)
    check_whole("batch_size", batch_size, 2)
    if not log_weight_clip >= 0:
        raise ValueError(f"`log_weight_clip` must be 0 or more, not {log_weight_clip!r}.")
    trained = [weight for weight in model.parameters() if weight.requires_grad] if isinstance(model, nn.Module) else []
    if not trained:
        raise TypeError("`model` must be a torch.nn.Module with weights to train. For closed forms, use `temper`.")
    if isinstance(reference, nn.Module) and not set(trained).isdisjoint(reference.parameters()):
        raise ValueError("`reference` shares weights with `model`, so it would move. Leave it out, or give a copy.")
    reference = model if reference is None else reference
    if isinstance(reference, nn.Module):
        reference = copy.deepcopy(reference).eval()
    with torch.no_grad():
        reference = _density(reference)
    if not hasattr(reference, "sample"):
        raise TypeError("The reference needs a method `sample(shape)`, as in torch.distributions.")

    optimizer = torch.optim.Adam(trained, learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    baseline = RunningMean(1)
    group = torch.zeros(batch_size, dtype=torch.long)
    shares = []
    for step in trange(steps, desc="Fitting", disable=None):
        with torch.no_grad():
            samples = reference.sample((batch_size,))
            log_p = _log_probs(reference, samples, "reference").cpu()
        baseline.observe(log_p, group)
        baseline.commit(torch.clone)
        weights = sample_weights(log_p, temperature, log_weight_clip, baseline.means(group))
        loss = -weighted_sum(weights, _log_probs(_density(model), samples, "model")) / batch_size
        if not loss.isfinite():
            raise FloatingPointError(
                f"The loss is not finite at step {step + 1}. Check that both densities are finite on the reference's "
                "samples, and lower `learning_rate` or `log_weight_clip`. The model has the weights of the step before."
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        shares.append(effective_share(weights))
    optimizer.zero_grad()
    warn_if_collapsed(sum(shares) / steps)
    return model
