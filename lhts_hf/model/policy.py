"""Run p or q_T for hidden states and next-token probabilities, through one interface."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from .adapter import keep_strength_in_recomputation
from .conditioning import Conditioning, Lookahead, Merged, TemperaturePrefix, conditioned
from .configuration import LHTSConfig
from .frozen_linear import FrozenLinear, autocast_dtype, has_large_weights
from .network import LogitFinish, Network, OutputHead, body_of, call_with_positions, mask_if_padded, traits_of
from .placement import execution_device, to_device
from .prefix import positions_of
from .rope import VaryingRope

_Value = TypeVar("_Value")


@dataclass
class Policy:
    """A distribution over next tokens, for rows that each have a long horizon temperature.

    With only a `network` it is that stock model, whatever the temperatures: this is p. The other parts make it q_T.
    Get one from `model.reference()` or `model.policy()`, and again after the weights, device or precision change.
    """

    network: Network
    prefix: TemperaturePrefix | None = None
    lookahead: Lookahead | None = None
    myopic_skip: bool = False
    start_token_id: int | None = None  # This replaces whatever id is at position 0.
    is_base_at_one: bool = True  # This says that at T = 1 the other parts change nothing.
    merged: Merged | None = None  # weights that hold the adapter at the rows' one temperature

    _products: FrozenLinear = field(default_factory=FrozenLinear)

    @cached_property
    def device(self) -> torch.device:
        """The device that takes the network's inputs."""
        return execution_device(self.network.get_input_embeddings())

    def place(self, value: _Value) -> _Value:
        """Copy a tensor to `device`, without waiting where that is safe. Other values pass through."""
        return to_device(value, self.device) if isinstance(value, Tensor) else value  # type: ignore[return-value]

    def fast_products(self) -> AbstractContextManager[object]:
        """Return a context that speeds up passes with no gradient. It does nothing where it would only add overhead."""
        is_cpu_float32 = self.device.type == "cpu" and self._dtype == torch.float32
        can_help = (is_cpu_float32 or autocast_dtype(self.device)) and self._has_large_weights
        return self._products if can_help else nullcontext()

    @cached_property
    def _dtype(self) -> torch.dtype:
        return self.network.dtype

    @cached_property
    def _has_large_weights(self) -> bool:
        return has_large_weights(self.network)

    @cached_property
    def head(self) -> OutputHead:
        return OutputHead.of(self.network)

    @cached_property
    def rope(self) -> VaryingRope | None:
        return VaryingRope.of(self.network)

    def prepare_inputs(self, input_ids: Tensor, **options: Any) -> dict[str, Any]:
        """Call the network's `prepare_inputs_for_generation`, without the cache if RoPE has made that out of date."""
        if self.rope is not None:
            options = self.rope.without_outdated_cache(input_ids, options)
        return self.network.prepare_inputs_for_generation(input_ids, **options)

    def _run(self, module: torch.nn.Module, position_ids: Tensor, **inputs: Any) -> Any:
        if self.rope is None:
            return call_with_positions(module, position_ids, **inputs)
        with self.rope.own_frequencies(position_ids, has_cache=inputs.get("cache") is not None):
            return call_with_positions(module, position_ids, **inputs)

    def _call(
        self, module: torch.nn.Module, input_ids: Tensor, position_ids: Tensor, temperatures: Tensor, **kwargs: Any
    ) -> Any:
        """Call the network or its body, with the prefix wherever the position is 0."""
        if self.prefix is None:
            return self._run(module, position_ids, input_ids=input_ids, **kwargs)
        is_prefix = position_ids == 0
        if self.start_token_id is not None:
            input_ids = input_ids.masked_fill(is_prefix, self.start_token_id)
        if self.network.training:
            keep_strength_in_recomputation(self.network)
        strength = 1 - temperatures  # in float32: bf16 cannot tell 0.999 from 1
        with conditioned(Conditioning(strength, self.prefix, is_prefix, self.merged)):
            return self._run(module, position_ids, input_ids=input_ids, **kwargs)

    def body(
        self, input_ids: Tensor, position_ids: Tensor, temperatures: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPast:
        """Run everything before the output layer. `kwargs` go to the network, such as `attention_mask` and `cache`."""
        output = self._call(body_of(self.network), input_ids, position_ids, temperatures, **kwargs)
        if self.lookahead is not None:
            output.last_hidden_state = self.lookahead(output.last_hidden_state, 1 - temperatures)
        return output

    def hidden_states(self, input_ids: Tensor, attention_mask: Tensor, temperatures: Tensor) -> Tensor:
        """Return the last hidden state after each token, (rows, length, width), from one pass with no cache."""
        columns = None
        if not traits_of(self.network).pads:  # padding on the right is read by no token, and so needs no mask
            columns = positions_of(attention_mask)
            order = (attention_mask == 0).long().argsort(dim=1, stable=True)
            input_ids = input_ids.gather(1, order[:, : int(columns.max()) + 1])
            attention_mask = torch.ones_like(input_ids)
        inputs = {"attention_mask": mask_if_padded(attention_mask), "use_cache": False}
        output = self.body(input_ids, positions_of(attention_mask), temperatures.to(input_ids.device), **inputs)
        hidden = output["last_hidden_state"].to(input_ids.device)
        return hidden if columns is None else hidden.take_along_dim(columns[..., None], 1)

    def logit_scale(self, temperatures: Tensor) -> Tensor:
        """Return the factor on the output layer's logits, which is 1/T with the myopic skip and otherwise 1."""
        return 1 / temperatures if self.myopic_skip else torch.ones_like(temperatures)

    def normalize(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """Turn the head's logits, (rows, vocabulary), into log-probabilities."""
        if self.myopic_skip:
            logits = logits * self.logit_scale(temperatures.to(logits.device))[:, None]
        return logits.log_softmax(-1)

    def predict(
        self, input_ids: Tensor, position_ids: Tensor, temperatures: Tensor, logits_to_keep: int | Tensor, **kwargs: Any
    ) -> CausalLMOutputWithPast:
        """Return float32 logits as a stock model does. This works even for a model that `head` does not support."""
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if self.lookahead is None:
            kwargs["logits_to_keep"] = logits_to_keep
            output = self._call(self.network, input_ids, position_ids, temperatures, **kwargs)
            is_whole = output.logits.shape[1] == input_ids.shape[1]  # a few families ignore `logits_to_keep`
            is_ignored = is_whole and (isinstance(kept, slice) or len(kept) != input_ids.shape[1])
            logits = (output.logits[:, kept] if is_ignored else output.logits).float()
        else:
            output = self.body(input_ids, position_ids, temperatures, **kwargs)
            layer = self.network.get_output_embeddings()
            logits = layer(output["last_hidden_state"].to(input_ids.device)[:, kept].to(layer.weight.dtype)).float()
            logits = LogitFinish.of(self.network.config.get_text_config())(logits)
        logits = logits.to(input_ids.device) * self.logit_scale(temperatures.to(input_ids.device))[:, None, None]
        rest = {name: output.get(name) for name in ("cache", "hidden_states", "attentions")}
        return CausalLMOutputWithPast(logits=logits, **rest)


class Model(Protocol):
    """The part of `LHTSForCausalLM` that decoding uses."""

    config: LHTSConfig

    @property
    def end_token_ids(self) -> list[int]: ...

    def reference(self) -> Policy: ...

    def policy(self) -> Policy: ...
