"""The cost per token, mu_T, that keeps the target from favouring early stops."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .decoding import sample_reference
from .frozen_linear import FrozenLinear
from .network import OutputHead
from .prefix import Rows

LENGTH_POLICIES = ("neutral", "exact")
_GRID = (0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 1.1, 1.25, 1.5)
CALIBRATION_SAMPLES = 16
_STEPS = 32


def calibrate_length_costs(model: Any, prompts: Rows) -> None:
    """Store in the config the mean log S per step under myopic sampling, unless it is there or not needed."""
    config = model.config
    if config.length_policy not in LENGTH_POLICIES:
        raise ValueError(f"`length_policy` must be one of {LENGTH_POLICIES}, not {config.length_policy!r}.")
    if config.length_policy == "exact" or config.length_costs is not None:
        return
    reference, device = model.reference().network, prompts.input_ids.device
    head = OutputHead.of(reference)
    rows = torch.arange(CALIBRATION_SAMPLES, device=device) % len(prompts.input_ids)
    longest = int(prompts.attention_mask.sum(1).max())
    steps = max(1, min(_STEPS, (config.context_length or longest + _STEPS) - longest))
    uniforms = torch.rand(CALIBRATION_SAMPLES, steps, generator=torch.Generator().manual_seed(0)).to(device)
    # Short prompts share one batch. Long ones take a batch for each temperature, to bound the cache.
    costs, products = [], FrozenLinear()
    for grid in torch.tensor(_GRID, device=device).split(len(_GRID) if longest <= 2 * _STEPS else 1):
        chosen = rows.repeat(len(grid))
        with products:
            samples = sample_reference(
                reference,
                head,
                (prompts.input_ids[chosen], prompts.attention_mask[chosen]),
                grid.repeat_interleave(CALIBRATION_SAMPLES),
                uniforms.repeat(len(grid), 1),
                model.end_token_ids,
            )
        totals, counts = (part.reshape(len(grid), -1).sum(1) for part in (samples.log_normalizers, samples.live))
        costs += (totals / counts).tolist()
    config.length_costs = {"temperatures": list(_GRID), "costs": costs}


def length_costs(config: Any, temperatures: Tensor) -> Tensor:
    """mu_T for each temperature. mu_T / (1 - 1/T) is a mean Renyi entropy, which is smooth, so that is interpolated."""
    if config.length_policy == "exact":
        return torch.zeros_like(temperatures)
    grid, costs = (np.array(config.length_costs[key]) for key in ("temperatures", "costs"))
    entropies = np.interp(temperatures.cpu().numpy(), grid, costs / (1 - 1 / grid))
    return torch.from_numpy(entropies).to(temperatures) * (1 - 1 / temperatures)
