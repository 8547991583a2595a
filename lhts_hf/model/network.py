"""Take a stock causal LM apart into its body and its output layer, so that logits can be made a few at a time."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel

from .frozen_linear import autocast_dtype
from .placement import weight_and_bias

if TYPE_CHECKING:

    class Network(PreTrainedModel, GenerationMixin):
        """A stock causal LM. transformers has no one class for these."""

        generation_config: GenerationConfig

        def get_input_embeddings(self) -> nn.Embedding: ...
        def get_output_embeddings(self) -> nn.Linear: ...
else:
    Network = PreTrainedModel


class Traits(NamedTuple):
    """Says which ways of running a network give the same predictions as running each sequence by itself."""

    pads: bool = True  # with left padding
    caches: bool = True  # with a cache whose rows branch
    trees: bool = False  # as a tree of tokens: see attention.py


def traits_of(network: nn.Module) -> Traits:
    return Traits(*vars(network).get("lhts_traits", ()))


def set_traits(network: nn.Module, traits: Traits) -> None:
    vars(network)["lhts_traits"] = tuple(traits)  # on the network, so that its copies have them too


def body_of(network: Network) -> nn.Module:
    """Return everything before the output layer. A few families, such as Llama 4, misname their `base_model`."""
    return getattr(network, "model", network) if network.base_model is network else network.base_model


@cache
def _takes_positions(forward: Callable[..., object]) -> bool:
    return "position_ids" in inspect.signature(forward).parameters


def call_with_positions(module: nn.Module, position_ids: Tensor, **inputs: Any) -> Any:
    """Call a model, with `position_ids` if it takes them. Those that do not, such as BLOOM, read the mask."""
    if _takes_positions(module.__class__.forward):
        inputs["position_ids"] = position_ids
    return module(**inputs, return_dict=True)


def mask_if_padded(attention_mask: Tensor) -> Tensor | None:
    """Return None for a mask of ones, which lets attention take its faster causal path."""
    return None if attention_mask.all() else attention_mask


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch gradients and dropout off. Afterwards each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def logit_cap(config: PreTrainedConfig) -> float | None:
    names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


class LogitFinish(NamedTuple):
    """What follows the output layer: Cohere, Granite and Falcon-H1 scale the logits, and Gemma 2 caps them."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        scaling = getattr(config, "logits_scaling", None) or 1
        return cls(scale * (scaling if config.model_type == "hyperclovax" else 1 / scaling), logit_cap(config))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


@dataclass
class OutputHead:
    """Turns hidden states into float32 logits. They may differ from the model's own by a constant at each position."""

    weight: Tensor
    bias: Tensor | None
    finish: LogitFinish

    @classmethod
    def of(cls, network: Network) -> Self:
        config = network.config.get_text_config()
        weight, bias = weight_and_bias(network.get_output_embeddings())
        if dtype := autocast_dtype(weight.device):
            # GPT-2's logits lie near -100, where bf16 steps by 0.5. Centring the rows moves them to near 0.
            if not logit_cap(config):
                weight = weight - weight.detach().mean(0)
            weight = weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return cls(weight, bias, LogitFinish.of(config))

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)
        return self.finish(logits.float())
