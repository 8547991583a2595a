"""The adapter added into the weights for one temperature, so that a trained model decodes at a stock one's cost.

The sums are kept beside the model, which is not changed, and are reused while the temperature and weights stay so.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor, nn

from .model_adapter import ScaledLoraLinear
from .model_frozen_linear import autocast_dtype
from .model_network import Network


class _Merged(NamedTuple):
    settings: list[object]  # the strength, and which base weights were used
    adapter: Tensor  # a copy, as writing to `.data` leaves no other trace
    weights: dict[nn.Module, Tensor]


_latest: WeakKeyDictionary[nn.Module, _Merged] = WeakKeyDictionary()


def merged_weight(layer: ScaledLoraLinear, strength: float) -> Tensor:
    """The layer's weight with `strength` times its adapter, in the base layer's own layout and precision."""
    return torch.add(layer.weight, layer.get_delta_weight("default"), alpha=strength).to(layer.weight.dtype)


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def merged_weights(network: Network, temperatures: Tensor) -> dict[nn.Module, Tensor] | None:
    """Each adapted layer's (outputs, inputs) weight for the rows' one temperature. None where that is of no use."""
    strength, *others = (1 - temperatures).unique().tolist()
    layers = [module for module in network.modules() if isinstance(module, ScaledLoraLinear)]
    bases = [layer.weight for layer in layers]
    if others or not layers or network.training or autocast_dtype(bases[0].device):
        return None
    # Quantized, sharded and offloaded weights cannot be added to.
    if any(type(base) is not nn.Parameter or base.is_meta or base.device != bases[0].device for base in bases):
        return None
    factors = [part.get_parameter("default.weight") for layer in layers for part in (layer.lora_A, layer.lora_B)]
    adapter = nn.utils.parameters_to_vector(factors)
    settings = [strength, *((base.data_ptr(), base._version, base.dtype) for base in bases)]
    latest = _latest.get(network)
    if latest is not None and latest.settings == settings and torch.equal(latest.adapter, adapter):
        return latest.weights
    del latest
    forget_merged(network)
    if 2 * sum(base.nbytes for base in bases) > _free_memory(bases[0].device):
        return None
    sums = {layer: merged_weight(layer, strength) for layer in layers}
    weights: dict[nn.Module, Tensor] = {layer: w.T if layer.fan_in_fan_out else w for layer, w in sums.items()}
    _latest[network] = _Merged(settings, adapter, weights)
    return weights


def forget_merged(network: nn.Module) -> None:
    _latest.pop(network, None)
