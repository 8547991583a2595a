"""LoRA from peft, with each row's update scaled by 1 - T.

The scale is set for the length of one call (see `conditioned`). Outside such a call the adapter is off, so the wrapped
network, called directly, is the reference p. An unscaled adapter is the same at every T, and stands in for the paper's
full finetune.
"""

import copy
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate.utils import has_offloaded_params
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as _DEFAULT_TARGETS
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .conditioning import add_change, conditioned, current
from .frozen_linear import autocast_dtype, linear_plus
from .network import Network
from .placement import execution_device

Settings = dict[str, Any]  # `config.adapter`
SKIPPED = "skipped_layers"  # This key lists the targeted layers that cannot take a scale for each row.
SCALED = "scaled"  # This key is False for an adapter that does not depend on T, and is otherwise absent.

_Strength = TypeVar("_Strength", float, Tensor)
_SELECTING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_BITSANDBYTES_LAYERS = ("Linear4bit", "Linear8bitLt")
# The options that leave the base weights alone and keep the update a plain product of two matrices.
_SUPPORTED = (
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    *_SELECTING,
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
)
_WITHOUT_EFFECT = (
    "task_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "fan_in_fan_out",
)


def _is_bare_product(layer: nn.Module) -> bool:
    """Return whether calling the layer only multiplies by its weight. accelerate's hooks replace `forward`."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is nn.Linear and layer.bias is None and type(layer.weight) is nn.Parameter and not has_hooks


class ScaledLoraLinear(lora.Linear):
    is_scaled = True

    def factor(self, strength: _Strength) -> _Strength:
        """Return what the product of the two matrices is multiplied by, where 1 - T is `strength`."""
        return (strength if self.is_scaled else 0 * strength + 1) * self.scaling["default"]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = current.call
        if call is None or self.disable_adapters:
            return self.base_layer(x, *args, **kwargs)
        if call.merged is not None and type(self.base_layer) in (nn.Linear, Conv1D):
            return call.merged[self](x, self.bias)
        down = self.lora_A["default"].get_parameter("weight")
        up = self.lora_B["default"].get_parameter("weight")
        lowered = autocast_dtype(x.device) if _is_bare_product(self.base_layer) else None
        x = x.to(lowered or x.dtype)  # Autocast would cast it once for each product.
        dropped = self.lora_dropout["default"](x) if self.training else x
        low = nn.functional.linear(self._cast_for(dropped.to(down.device), down), down)
        scale = self.factor(call.strength.to(low.device)).to(low.dtype)
        low = (low.reshape(len(scale), -1) * scale[:, None]).view_as(low)  # some models flatten rows and columns
        change = nn.functional.linear(low, up)
        if lowered:
            return linear_plus(x, self.base_layer.get_parameter("weight"), change)
        return add_change(self.base_layer(x, *args, **kwargs), change)

    @staticmethod
    def _cast_for(x: Tensor, weight: Tensor) -> Tensor:
        return x if torch.is_autocast_enabled(x.device.type) else x.to(weight.dtype)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("An LHTS adapter is scaled by 1 - T on every call, so peft cannot merge it. Keep it unmerged.")


def adapter_settings(peft_config: object) -> Settings:
    """Return the settings that a checkpoint stores. Options that would change the base model are refused."""
    if type(peft_config) is not LoraConfig:
        raise ValueError(f"`peft_config` must be a peft LoraConfig, not {type(peft_config).__name__}.")
    given = peft_config.to_dict()
    defaults = LoraConfig().to_dict()
    refused = [k for k, v in given.items() if k not in _SUPPORTED + _WITHOUT_EFFECT and v != defaults.get(k)]
    if given["init_lora_weights"] not in (True, False, "gaussian", "orthogonal"):
        refused.append("init_lora_weights")
    if refused:
        options = ", ".join(f"`{name}={given[name]!r}`" for name in refused)
        raise ValueError(
            f"LoraConfig with {options} is not supported: the adapter must be plain LoRA that leaves the base model, "
            "which is the reference, unchanged. Remove that option, or train all weights with no `peft_config`."
        )
    return json.loads(json.dumps({name: given[name] for name in _SUPPORTED}, default=sorted))


def targeted_layers(network: Network, settings: Settings) -> list[str]:
    """Return the names of the linear layers that `settings` ask for.

    peft would read the same settings as covering fused experts and routers too, which are not layers.
    """
    targets = settings["target_modules"] or _DEFAULT_TARGETS.get(network.config.model_type, "all-linear")
    takes_all = isinstance(targets, str) and targets.lower() == "all-linear"
    options = {name: settings[name] for name in _SELECTING if name in settings}
    config = LoraConfig(**{**options, "target_modules": ".*" if takes_all else targets})
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    names = []
    for name, module in network.named_modules():
        if not check_target_module_exists(config, name):
            continue
        if isinstance(module, nn.Linear | Conv1D) and module not in ends:
            names.append(name)
        elif not takes_all:
            raise ValueError(
                f"LoRA on `{name}` is not supported. Give `target_modules` only linear layers inside the blocks, "
                'or "all-linear".'
            )
    return names


def inject_adapter(network: Network, settings: Settings) -> None:
    """Add float32 LoRA weights to `network` and freeze the rest of it."""
    names = [name for name in targeted_layers(network, settings) if name not in settings.get(SKIPPED, ())]
    options = {name: value for name, value in settings.items() if name not in (*_SELECTING, SKIPPED, SCALED)}
    transposed = any(isinstance(module, Conv1D) for module in network.modules())
    inject_adapter_in_model(
        LoraConfig(**copy.deepcopy(options), target_modules=names, fan_in_fan_out=transposed), network
    )
    for module in network.modules():
        if isinstance(module, lora.LoraLayer):
            if type(module) is not lora.Linear and type(module).__name__ not in _BITSANDBYTES_LAYERS:
                raise ValueError(f"LoRA on {type(module).__name__} layers is not supported. Target plain linear ones.")
            module.__class__ = ScaledLoraLinear  # type: ignore[assignment]
            vars(module)["is_scaled"] = settings.get(SCALED, True)
            for factor in (module.lora_A, module.lora_B):
                factor.float()
                if has_offloaded_params(module.base_layer):  # peft has put it on no device, with the base weight
                    factor.to_empty(device=execution_device(module.base_layer))


class _Recompute:
    """Wraps activation checkpointing, so that a layer is rerun with the same 1 - T as in its first run."""

    def __init__(self, checkpoint: Callable[..., object]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, layer: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        call = current.call

        def run(*args: Any, **kwargs: Any) -> object:
            with conditioned(call):
                return layer(*args, **kwargs)

        return self.checkpoint(run, *args, **kwargs)


def keep_strength_in_recomputation(network: nn.Module) -> None:
    for module in network.modules():
        checkpoint = vars(module).get("_gradient_checkpointing_func")
        if checkpoint is not None and not isinstance(checkpoint, _Recompute):
            vars(module)["_gradient_checkpointing_func"] = _Recompute(checkpoint)
