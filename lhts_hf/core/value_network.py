"""A small network that learns a value as a run goes, and is used as the running statistics are."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad
from torch.optim.adamw import adamw

from .statistics import Reduce

_UNITS = 256
_ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 1.0, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_ON_DEVICE = ("weights", "average", "adam_moments")
_AVERAGED_STEPS = 50


class ValueNetwork:
    """Fits target = factor * f(features) by least squares, where f has one hidden layer and starts at 0.

    Each commit is one step of AdamW on what all processes have observed since the last. Predictions come from a moving
    average of the weights, which is steadier. The weights are one vector, and stay on the features' device.
    """

    def __init__(self, width: int) -> None:
        first = torch.randn(_UNITS * (width + 1), generator=torch.Generator().manual_seed(0)) / (3 * width) ** 0.5
        weights = pad(first, (0, _UNITS + 1))
        self.state = {
            "weights": weights,
            "average": weights.clone(),
            "adam_moments": torch.zeros(2, len(weights)),
            "steps": torch.zeros(()),
            "sums": torch.zeros(3, width, dtype=torch.float64),  # of each feature's powers 0, 1 and 2
        }
        self.pending = {"gradient": torch.zeros_like(weights), "sums": torch.zeros_like(self.state["sums"])}

    def _weights(self, name: str, device: torch.device) -> Tensor:
        self.state[name] = self.state[name].to(device)
        return self.state[name]

    def _standardised(self, features: Tensor) -> Tensor:
        count, total, squares = self.state["sums"]
        mean = total / count.clamp(min=1)
        variance = (squares + 1) / (count + 1) - mean**2 * count / (count + 1)  # Before any data it is 1.
        mean, scale = torch.stack([mean, variance.rsqrt()]).float().to(features.device)
        return (features - mean) * scale

    def _run(self, weights: Tensor, features: Tensor) -> Tensor:
        first, last = weights[: -_UNITS - 1].view(_UNITS, -1), weights[-_UNITS - 1 :]
        with torch.autocast(features.device.type, enabled=False):
            units = gelu(self._standardised(features) @ first[:, :-1].T + first[:, -1])
            return units @ last[:-1] + last[-1]

    def predict(self, features: Tensor, factors: Tensor) -> Tensor:
        return factors * self._run(self._weights("average", features.device), features).cpu()

    @torch.enable_grad()
    def observe(self, features: Tensor, factors: Tensor, targets: Tensor) -> None:
        weights = self._weights("weights", features.device).detach().requires_grad_()
        errors = factors * self._run(weights, features).cpu() - targets
        (gradient,) = torch.autograd.grad(errors.square().sum(), weights)
        self.pending["gradient"] = gradient.add_(self.pending["gradient"].to(gradient))
        rows = features.cpu().double()
        self.pending["sums"] += torch.stack([(rows**power).sum(0) for power in range(3)])

    def commit(self, reduce: Reduce) -> None:
        gradient, sums = (reduce(self.pending[name]) for name in ("gradient", "sums"))
        self.pending = {name: torch.zeros_like(value) for name, value in self.pending.items()}
        count = float(sums[0, 0])
        if not count:
            return
        self.state["sums"] = self.state["sums"] + sums
        weights, average, moments = (self._weights(name, gradient.device) for name in _ON_DEVICE)
        steps = self.state["steps"]
        tensors = ([weights], [gradient / count], [moments[0]], [moments[1]])
        adamw(*tensors, [], [steps], amsgrad=False, maximize=False, **_ADAMW)
        average.lerp_(weights, max(1 / _AVERAGED_STEPS, 4 / (3 + float(steps))))  # Early weights are soon forgotten.
