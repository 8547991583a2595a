"""Merge the adapter with the weights for one temperature, so that a trained model decodes at a stock one's cost.

The results are kept beside the model, which is not changed, and are reused until the temperature or a weight changes.
Writing to a weight's `.data` leaves no trace, so each call of `merged_weights` reads the weights, at about the cost of
one token. Call it once for a request, and not for each token.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .adapter import ScaledLoraLinear
from .conditioning import Merged, MergedLayer
from .frozen_linear import autocast_dtype
from .frozen_updates import FrozenUpdate, can_be_added_to, frozen_updates
from .memory import free_memory
from .network import Network

_MEMORY_SHARE = 0.25  # of the free memory, which is what a batch leaves of it
_RANK_STEP = 8  # A GPU's fast kernels need rows of a multiple of this length.


class _Latest(NamedTuple):
    settings: list[object]  # the strength, the layers with their scales, and which base weights were used
    adapter: Tensor  # a copy of the adapter's weights
    fingerprint: Tensor  # of the base weights
    weights: Merged


_latest: WeakKeyDictionary[nn.Module, _Latest] = WeakKeyDictionary()


def _merged_layer(layer: ScaledLoraLinear, strength: float) -> MergedLayer:
    """Return the layer's weight with its adapter where 1 - T is `strength`, and with any frozen update that it has."""
    weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
    down, up = (part.get_parameter("default.weight").float() for part in (layer.lora_A, layer.lora_B))
    update = FrozenUpdate(down, layer.factor(strength) * up)
    for frozen in frozen_updates(layer).values():
        update = update.plus(frozen.to(weight.device))
    if torch.finfo(weight.dtype).bits >= 32:
        return MergedLayer(weight + update.up @ update.down)
    spare = -len(update.down) % _RANK_STEP
    widened = torch.cat([weight, pad(update.up, (0, spare)).to(weight.dtype)], 1)
    return MergedLayer(widened, pad(update.down, (0, 0, 0, spare)).to(weight.dtype))


def _fingerprint(weights: list[Tensor]) -> Tensor:
    """Summarise the weights, so that a change to them can be detected.

    A product with a fixed vector shows entries that have changed places. A sum of bits shows the smallest change.
    """
    probe = torch.arange(max(weight.shape[1] for weight in weights), device=weights[0].device).cos()
    parts = []
    for weight in weights:
        parts.append(weight.detach().mv(probe[: weight.shape[1]].to(weight.dtype)).view(torch.int16))
        parts.append(weight.detach().reshape(1, -1).view(torch.int16).sum(1, dtype=torch.int16))
    return torch.cat(parts)


@torch.no_grad()
def merged_weights(network: Network, temperatures: Tensor) -> Merged | None:
    """Return each adapted layer's merged weight, for rows that all have one temperature.

    The result is None if the temperatures differ, or if merging would take too much memory.
    """
    strength, *others = (1 - temperatures).unique().tolist()
    layers = [module for module in network.modules() if isinstance(module, ScaledLoraLinear)]
    bases = [layer.weight for layer in layers]
    if others or not layers or network.training or autocast_dtype(bases[0].device):
        return None
    if not all(can_be_added_to(layer.base_layer) and layer.weight.device == bases[0].device for layer in layers):
        return None
    factors = [part.get_parameter("default.weight") for layer in layers for part in (layer.lora_A, layer.lora_B)]
    adapter = nn.utils.parameters_to_vector(factors)
    scales = [(layer, layer.scaling["default"]) for layer in layers]
    settings = [strength, *scales, *((base.data_ptr(), base._version, base.dtype) for base in bases)]
    fingerprint = _fingerprint(bases)
    latest = _latest.get(network)
    is_same = latest is not None and latest.settings == settings and torch.equal(latest.adapter, adapter)
    if latest is not None and is_same and torch.equal(latest.fingerprint, fingerprint):
        return latest.weights
    del latest
    forget_merged(network)
    if sum(base.nbytes for base in bases) > _MEMORY_SHARE * free_memory(bases[0].device):
        return None
    weights: Merged = {layer: _merged_layer(layer, strength) for layer in layers}
    _latest[network] = _Latest(settings, adapter, fingerprint, weights)
    return weights


def forget_merged(network: nn.Module) -> None:
    _latest.pop(network, None)
