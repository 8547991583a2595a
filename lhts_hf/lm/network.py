"""A stock causal LM taken apart into its body and its output layer, so that logits can be made a few at a time."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel

from .frozen_linear import autocast_dtype

if TYPE_CHECKING:

    class Network(PreTrainedModel, GenerationMixin):
        """A stock causal LM. transformers has no one class for these."""

        generation_config: GenerationConfig

        def get_input_embeddings(self) -> nn.Embedding: ...
        def get_output_embeddings(self) -> nn.Linear: ...
else:
    Network = PreTrainedModel


@cache
def _takes_positions(model_class: Any) -> bool:
    return "position_ids" in inspect.signature(model_class.forward).parameters


def call_with_positions(module: nn.Module, position_ids: Tensor, **inputs: Any) -> Any:
    """Call a model, with `position_ids` if it takes them. Those that do not, such as BLOOM, read the mask."""
    if _takes_positions(module.__class__):
        inputs["position_ids"] = position_ids
    return module(**inputs, return_dict=True)


def mask_if_padded(attention_mask: Tensor) -> Tensor | None:
    """None for a mask of ones, which lets attention take its faster causal path."""
    return None if attention_mask.all() else attention_mask


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients and no dropout. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def finish_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """What model families do after the output layer: Cohere and Granite scale, and Gemma 2 caps."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@dataclass
class OutputHead:
    """Hidden states to float32 logits, up to a constant for each token."""

    weight: Tensor
    bias: Tensor | None
    config: PreTrainedConfig

    @classmethod
    def of(cls, network: Network) -> Self:
        layer = network.get_output_embeddings()
        config = network.config.get_text_config()
        weight: Tensor = layer.weight
        bias: Tensor | None = layer.bias
        if dtype := autocast_dtype(weight.device):
            # GPT-2's logits lie near -100, where bf16 steps by 0.5. Centring the rows moves them to near 0.
            if not getattr(config, "final_logit_softcapping", None):
                weight = weight - weight.detach().mean(0)
            weight = weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return cls(weight, bias, config)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)
        return finish_logits(logits.float(), self.config)


def check_separable(network: Network, start_token_id: int) -> None:
    """Refuse a model whose own predictions differ from those of its body followed by `OutputHead`."""
    device = network.device
    name = type(network).__name__
    layer = network.get_output_embeddings()
    if type(layer) is nn.Linear and layer.weight.device.type != "meta":
        probe = torch.tensor([[start_token_id, 0, 1]], device=device)
        with evaluation_mode(network), torch.autocast(device.type, enabled=False):
            expected = network(input_ids=probe, use_cache=False).logits.float()
            hidden = network.base_model(input_ids=probe, use_cache=False)[0]
            if hidden.shape[-1] == layer.in_features:
                error = (OutputHead.of(network)(hidden) - expected).abs().max()
                if error <= (1e-4 + 4 * torch.finfo(layer.weight.dtype).eps) * expected.abs().max():
                    return
    raise ValueError(
        f"The logits of this {name} are not a plain linear layer on its last hidden state, or that layer is offloaded. "
        "It can generate, but training, particles and evaluation do not support it."
    )
