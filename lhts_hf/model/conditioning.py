"""The small learned parts through which T enters. Each is scaled by 1 - T, so that it does nothing at T = 1."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Rounding from float32 drops this many bits.
_STRIDE = 40503  # 2^16 over the golden ratio, so that its multiples spread evenly
_QUIET_NAN = 0x7FC00000


def add_change(values: Tensor, change: Tensor) -> Tensor:
    """Return `values + change` in the precision of `values`, rounded so that a small change is kept on average.

    In half precision the nearest number to the sum is often the old value, which would lose much of a trained effect
    near T = 1. So each column rounds up from its own threshold (dithering). A change of 0 gives `values` exactly.
    """
    if values.dtype not in _DROPPED_BITS:
        return values + change.to(values.dtype)
    total = values + change.float()
    step = 1 << _DROPPED_BITS[values.dtype]
    thresholds = torch.arange(0, total.shape[-1] * _STRIDE, _STRIDE, device=total.device).int() & (step - 1)
    # Gradients pass as they do through a cast. The clamp keeps a NaN from overflowing into a number.
    total.detach().view(torch.int32).clamp_(max=_QUIET_NAN).add_(thresholds).bitwise_and_(-step)
    return total.to(values.dtype)


class TemperaturePrefix(nn.Module):
    """Adds (1 - T) * v to the first token's embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(width, dtype=torch.float32))

    def reset_parameters(self) -> None:
        init.zeros_(self.vector)

    def forward(self, embeddings: Tensor, is_prefix: Tensor, strength: Tensor) -> Tensor:
        """Add the prefix to `embeddings`, (rows, length, width), where `is_prefix`. `strength` is each row's 1 - T."""
        offset = strength.to(embeddings.device)[:, None, None] * self.vector.to(embeddings.device, torch.float32)
        return torch.where(is_prefix.to(embeddings.device)[..., None], add_change(embeddings, offset), embeddings)


class Lookahead(nn.Module):
    """Adds (1 - T) * g(hidden state) before the output layer.

    g is affine: a low-rank map of the standardised state, a constant, and a multiple of the state itself. It starts
    at zero. `calibrate` sets its units so that one learning rate suits it and the adapter, on any model.

    With `linear`, a projection of the state that is 1 on average stands in for the number 1. g then has no constant,
    and can be folded into an output layer that has no room for one.
    """

    mean: Tensor
    inverse_std: Tensor
    gain: Tensor

    def __init__(self, width: int, rank: int, linear: bool) -> None:
        super().__init__()
        self.linear = linear
        self.down = nn.Parameter(torch.empty(rank, width, dtype=torch.float32))
        self.up = nn.Parameter(torch.empty(width, rank, dtype=torch.float32))
        self.constant = nn.Parameter(torch.empty(width, dtype=torch.float32))
        self.sharpening = nn.Parameter(torch.empty(1, dtype=torch.float32))
        for name, size in (("mean", width), ("inverse_std", width), ("gain", 1)):
            self.register_buffer(name, torch.empty(size, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for tensor in (self.down, self.constant, self.sharpening, self.mean):
            init.zeros_(tensor)
        for tensor in (self.inverse_std, self.gain):
            init.ones_(tensor)
        bound = len(self.up) ** -0.5
        init.uniform_(self.up, -bound, bound)

    @torch.no_grad()
    def calibrate(self, mean: Tensor, std: Tensor, output_weight: Tensor) -> None:
        self.mean.copy_(mean)
        # A batch of nearly equal states says nothing of their spread, so their typical size stands in for it.
        shortfall = (mean.abs().median() - 4 * std.mean()).clamp(min=0)
        self.inverse_std.copy_(1 / (std + 0.05 * std.mean() + shortfall).clamp(min=1e-6))
        self.gain.fill_(0.2 / output_weight.float().var(0).mean().sqrt())

    def forward(self, hidden: Tensor, strength: Tensor) -> Tensor:
        with torch.autocast(self.down.device.type, enabled=False):
            state = hidden.to(self.down.device, torch.float32)
            unit: Tensor | int = 1
            if self.linear:
                direction = self.mean * self.inverse_std.float() ** 2
                unit = (state @ direction / (self.mean.float() @ direction).clamp(min=1e-6))[..., None]
            standardised = (state - unit * self.mean) * self.inverse_std
            low_rank = standardised @ self.down.float().T @ self.up.float().T
            change = self.gain * (low_rank + unit * self.constant) + 4 * self.sharpening * state
            return add_change(hidden.to(state.device), strength.to(state.device)[:, None, None] * change)


class MergedLayer(NamedTuple):
    """A linear layer's weight with its adapter, at one temperature.

    In float32 the two are added. In half precision the sum would round much of the adapter away. There the adapter's
    second matrix stands beside the weight, as more columns, so that one product sums both before it rounds.
    """

    weight: Tensor  # (outputs, inputs), or with `down` (outputs, inputs + rank)
    down: Tensor | None = None  # (rank, inputs): the adapter's first matrix, if it has not been added

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.down is not None:
            x = torch.cat([x, nn.functional.linear(x, self.down)], -1)
        return nn.functional.linear(x, self.weight, bias)


Merged = dict[nn.Module, MergedLayer]


class Conditioning(NamedTuple):
    """Holds what the layers inside a stock network need to know during one call of q_T."""

    strength: Tensor  # 1 - T, (rows,)
    prefix: TemperaturePrefix
    is_prefix: Tensor  # (rows, length)
    merged: Merged | None


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: Conditioning | None = None  # torch.compile cannot guard a class attribute that a thread shadows


current = _Current()


@contextmanager
def conditioned(call: Conditioning | None) -> Iterator[None]:
    """Switch the prefix and the adapter on, in this thread only. Outside this context the network is p."""
    previous = current.call
    current.call = call
    try:
        yield
    finally:
        current.call = previous


def add_prefix(layer: nn.Module, inputs: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
    """Add the prefix, as a hook on the embedding layer. `inputs_embeds` would skip what some models do with ids."""
    if (call := current.call) is None:
        return embeddings
    by_row = embeddings.view(len(call.strength), -1, embeddings.shape[-1])
    return call.prefix(by_row, call.is_prefix, call.strength).view_as(embeddings)
