"""A causal language model conditioned on a long horizon temperature."""

import copy
import os
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Cache, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..backends.torch.probes import check_inputs, check_separable, check_wrapped, examine
from ..model.adapter import inject_adapter
from ..model.conditioning import Lookahead, TemperaturePrefix, add_prefix
from ..model.configuration import LHTSConfig
from ..model.loading import ModelOrName, access_options, as_plain_model, load_causal_lm
from ..model.merging import forget_merged
from ..model.network import Network, mask_if_padded
from ..model.placement import execution_device, is_offloaded
from ..model.policy import Policy
from ..model.prefix import (
    add_start_tokens,
    cached_slots,
    check_context,
    check_position_ids,
    mark_cache,
    positions_of,
    unmask_slots,
)
from ..model.reference import load_base
from ..model.start_token import base_tokenizer, check_start_token, empty_prompt_token, token_ids, with_turn_ends
from ..model.temperatures import Temperature
from ..model.user_adapter import adapter_of
from .checkpoints import LHTSPreTrainedModel
from .generation import GenerateCall, LHTSGenerationMixin, sampling_defaults


class LHTSForCausalLM(LHTSPreTrainedModel, LHTSGenerationMixin):
    """A causal language model that takes a long horizon temperature T.

    It wraps a base model p. The wrapped model, q_T, is trained toward the distribution that is proportional to
    p(x)^(1/T) over whole outputs x. Make an untrained one with `from_base`, or load a checkpoint with
    `from_pretrained`. The constructor is what those two call.

    Args:
        config: The settings that a checkpoint stores.
        language_model: The causal LM to wrap. By default one with random weights is built from `config.text_config`.

    Attributes:
        language_model: The wrapped transformers model, with any adapter inside it. If it is called directly, the
            adapter and the temperature prefix are off.
        temperature_prefix: The learned vector that is added to the first token's embedding, scaled by 1 - T.
        lookahead: The learned term that is added before the output layer, scaled by 1 - T, or None.
        base_adapter: The peft adapter that is part of p, or None.
        origin: Where the checkpoint was loaded from, and the options for reaching the Hub. It is never saved.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from lhts_hf import LHTSForCausalLM
        >>> model = LHTSForCausalLM.from_base("openai-community/gpt2")
        >>> inputs = AutoTokenizer.from_pretrained("openai-community/gpt2")("Once", return_tensors="pt")
        >>> output = model.generate(**inputs, long_horizon_temperature=0.5, num_particles=4, max_new_tokens=3)
        >>> len(output)
        1
    """

    supports_gradient_checkpointing = True
    _keep_in_fp32_modules_strict = ("temperature_prefix", "lookahead")  # type: ignore[assignment]
    # The wrapped model checks these for itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: LHTSConfig, language_model: Network | None = None) -> None:
        super().__init__(config)
        if language_model is None:
            language_model = AutoModelForCausalLM.from_config(config.text_config)
        else:
            for module in language_model.modules():  # or `post_init` would redraw those made by hand
                vars(module)["_is_hf_initialized"] = True
        self.language_model = language_model
        self.temperature_prefix = TemperaturePrefix(self.get_input_embeddings().weight.shape[1])
        self.temperature_prefix.to(execution_device(self.get_input_embeddings()))
        self._hook_embeddings()
        self.lookahead: Lookahead | None = None
        self.origin = {}
        self.base_adapter = adapter_of(language_model)
        self._separable = False
        self.set_reference(None)
        self.post_init()
        if hasattr(language_model, "hf_device_map"):  # so that `pipeline` and accelerate leave it where it is
            self.hf_device_map = language_model.hf_device_map
        if config.adapter is not None:
            inject_adapter(language_model, config.adapter)
        if config.lookahead_rank:
            self.add_lookahead(config.lookahead_rank)

    @classmethod
    def from_base(
        cls, base_model: ModelOrName, *, myopic_skip: bool = True, start_token_id: int | None = None, **kwargs: Any
    ) -> Self:
        """Wrap a causal LM as an untrained LHTS model.

        With `myopic_skip`, the result at a long horizon temperature T is exactly the base model at the myopic
        (per-token) temperature T. Train it with `LHTSTrainer`, or sample it with `num_particles`, to do better.

        Args:
            base_model: The Hub id or folder of a causal LM or of a peft adapter, or a loaded model. A loaded causal LM
                is wrapped and not copied, and a `PeftModel` is copied.
            myopic_skip: Whether to divide the logits by T, so that training only has to learn how a token affects
                the later ones.
            start_token_id: A token to put before every sequence, which then carries the temperature prefix, as in the
                paper. By default no token is added, and each sequence's own first token carries the prefix.
            **kwargs: Options for `AutoModelForCausalLM.from_pretrained`, such as `dtype` or `revision`. They apply
                only if `base_model` is a name.

        Returns:
            The model, in evaluation mode.

        Raises:
            ValueError: If the model is not a causal LM that can take a temperature prefix.

        Example:
            >>> from lhts_hf import LHTSForCausalLM
            >>> model = LHTSForCausalLM.from_base("openai-community/gpt2", dtype="float32")
            >>> model.config.kind
            'untrained'
        """
        if isinstance(base_model, str | os.PathLike):
            network, name, revision = load_causal_lm(os.fspath(base_model), **kwargs)
            network = as_plain_model(network)
        elif kwargs:
            raise ValueError(f"{sorted(kwargs)} apply only when the base model is given by name. Remove them.")
        else:
            network = as_plain_model(base_model)
            name = getattr(base_model, "name_or_path", "")
            revision = None
        check_start_token(network, start_token_id)
        config = LHTSConfig(
            text_config=network.config,
            start_token_id=start_token_id,
            myopic_skip=myopic_skip,
            base_model_name_or_path=name or None,
            base_model_revision=revision,
        )
        model = cls(config, network)
        check_wrapped(model.policy())
        examine(network)
        model.origin = access_options(kwargs)
        model.generation_config = sampling_defaults(network.generation_config)
        tokenizer = None
        if model.base_adapter is not None:
            config.base_adapter = model.base_adapter.record
            tokenizer = model.base_adapter.tokenizer
            kwargs.pop("subfolder", None)  # it was the adapter's
        model.follow_tokenizer(tokenizer or base_tokenizer(config, kwargs))
        return model.eval()

    def follow_tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Set the token that stands for an empty prompt, and add any end tokens that the generation config lacks.

        `from_base` does this with the base model's own tokenizer.

        Args:
            tokenizer: The tokenizer whose special tokens and chat template are read. With None only the configs are.
        """
        self.config.empty_prompt_token_id = empty_prompt_token(self.language_model, tokenizer)
        if tokenizer is not None and (tokenizer.chat_template or not self.end_token_ids):
            ends = with_turn_ends(self.end_token_ids, tokenizer, len(self.get_input_embeddings().weight))
            if ends != self.end_token_ids:
                self.generation_config.eos_token_id = ends

    def train(self, mode: bool = True) -> Self:
        """Switch between training and evaluation. Training frees the merged weights that decoding may have kept.

        Args:
            mode: Whether to train.
        """
        if mode:
            forget_merged(self.language_model)
        return super().train(mode)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, TemperaturePrefix | Lookahead):
            module.reset_parameters()

    def get_input_embeddings(self) -> nn.Embedding:
        """Return the wrapped model's embedding layer."""
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Linear:
        """Return the wrapped model's output layer."""
        return self.language_model.get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Resize the vocabulary of an untrained model, and return its new embedding layer.

        Args:
            *args: The arguments of transformers' `resize_token_embeddings`, of which the first is the new size.
            **kwargs: Its keyword arguments.

        Raises:
            ValueError: If the model has been prepared for training, since resizing would change p.
        """
        if self.config.kind != "untrained":
            raise ValueError(
                "`resize_token_embeddings` would change the reference that this model is trained against. "
                "Resize before making the trainer."
            )
        self.config.length_costs = None
        embeddings = self.language_model.resize_token_embeddings(*args, **kwargs)
        self._hook_embeddings()
        return embeddings

    def _hook_embeddings(self) -> None:
        """Make the embedding layer add the prefix. A network that is wrapped twice gets one hook."""
        layer = self.get_input_embeddings()
        if add_prefix not in layer._forward_hooks.values():
            layer.register_forward_hook(add_prefix)

    def add_lookahead(self, rank: int) -> None:
        """Add the learned term before the output layer, which starts at zero. `LHTSTrainer` calls this itself.

        Args:
            rank: The rank of the term's linear map.
        """
        layer = self.get_output_embeddings()
        self.lookahead = Lookahead(layer.in_features, rank, self.config.lookahead_is_linear).to(execution_device(layer))
        self.config.lookahead_rank = rank

    def set_reference(self, network: Network | None) -> None:
        """Give a full finetune its base model p, which is kept apart from the trained weights.

        Args:
            network: The frozen base model. With None it is loaded by its stored name when it is next needed.
        """
        vars(self)["_reference"] = network  # not a submodule, so that it is never trained, wrapped or saved as q

    def reference(self) -> Policy:
        """Return the frozen base model p, on this model's devices. A full finetune loads it on first use."""
        if not self._separable:
            check_separable(self.language_model)
            examine(self.language_model)
            self._separable = True
        if self.config.kind != "full":
            return Policy(self.language_model)
        network = self._reference
        if network is None:
            options = {"dtype": self.language_model.dtype, "config": copy.deepcopy(self.config.text_config)}
            network = load_base(
                self.config, self.origin, self.base_adapter, **options, **self.origin.get("placement", {})
            )
            self.set_reference(network.requires_grad_(False))
        if len(set(getattr(network, "hf_device_map", {}).values())) < 2 and not is_offloaded(network):
            nn.Module.to(network, self.policy().device)
        examine(network)
        return Policy(network.eval())

    def policy(self) -> Policy:
        """Return q_T in the form that the samplers and the trainer run."""
        config = self.config
        parts = (self.temperature_prefix, self.lookahead, config.myopic_skip, config.start_token_id)
        return Policy(self.language_model, *parts, config.is_base_at_one)

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens that end a reply, from the generation config."""
        return token_ids(self.generation_config.eos_token_id, self.language_model)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        long_horizon_temperature: Temperature | None = None,
        return_dict: bool | None = None,
        _temperatures: Tensor | None = None,
        _call: GenerateCall | None = None,
        _loss: Callable[[Policy], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Compute the logits of q_T, which are aligned with `input_ids` as a stock model's are.

        The arguments that begin with an underscore are set by `generate` and by the trainer.

        Args:
            input_ids: The token ids, (batch, length).
            attention_mask: This is 1 for a token and 0 for padding. With a `cache` it covers the cached tokens too.
            position_ids: The tokens' positions, which by default are counted from the mask. Packed sequences and
                other custom positions are refused, because each sequence needs its own temperature prefix.
            cache: A KV cache that an earlier call returned, for the same sequences and temperatures.
            labels: The targets of a plain cross-entropy loss under q_T. `LHTSTrainer` computes the LHTS loss.
            logits_to_keep: How many of the last positions get logits, or a tensor of positions. 0 means all.
            long_horizon_temperature: T, as one value or one for each sequence. The default is that of `generate`.
            return_dict: If this is False, the result is a tuple.
            **kwargs: Options for the wrapped model, such as `use_cache` or `output_hidden_states`. `inputs_embeds`
                and `token_type_ids` are refused.

        Returns:
            A `CausalLMOutputWithPast`, whose `logits` are float32, (batch, length, vocabulary).

        Example:
            At T = 1 the model is its base model.

            >>> import torch
            >>> from lhts_hf import LHTSForCausalLM
            >>> model = LHTSForCausalLM.from_base("openai-community/gpt2")
            >>> ids = torch.tensor([[5, 6, 7]])
            >>> logits = model(ids, long_horizon_temperature=1.0).logits
            >>> torch.allclose(logits, model.language_model(ids).logits, atol=1e-4)
            True
        """
        if _loss is not None:  # the trainer's loss runs here, where DDP, FSDP and autocast have their hooks
            return _loss(self.policy())
        for name in ("inputs_embeds", "token_type_ids"):
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"`{name}` cannot be used with a temperature prefix. Pass `input_ids` alone.")
        if input_ids is None:
            raise ValueError("Pass `input_ids`.")
        if _call is not None and _temperatures is not None and position_ids is not None:
            # `generate` has added any start tokens already.
            inputs = {"attention_mask": attention_mask, "cache": cache, **kwargs}
            return _call.policy.predict(input_ids, position_ids, _temperatures, logits_to_keep, **inputs)

        cache = kwargs.pop("past_key_values", cache)
        width = input_ids.shape[-1]
        temperatures = self.resolve_temperatures(long_horizon_temperature, len(input_ids)).to(input_ids.device)
        is_bare = all(part is None for part in (attention_mask, position_ids, cache, labels, return_dict, *kwargs))
        only_scores = is_bare and isinstance(logits_to_keep, int) and not (logits_to_keep or torch.is_grad_enabled())
        if (
            only_scores
            and width == self.config.context_length
            and add_start_tokens(input_ids, None, self.config.start_token_id).shift
        ):
            return self._score_full_context(input_ids, temperatures)
        input_ids, mask, added = self._place_slots(input_ids, attention_mask, position_ids, cache, temperatures)
        check_inputs(self.language_model, mask, cache is not None)
        check_context(int(mask.sum(1).max()), self.config.context_length, "Shorten the input.")
        shift = input_ids.shape[1] - width
        if isinstance(logits_to_keep, int):
            logits_to_keep = min(logits_to_keep or width, width)
        else:
            logits_to_keep = logits_to_keep % width + shift
        loss_options = {key: kwargs.pop(key) for key in ("num_items_in_batch", "shift_labels") if key in kwargs}
        positions = positions_of(mask)[:, -input_ids.shape[1] :]
        inputs = {"attention_mask": mask_if_padded(mask), "cache": cache, **kwargs}
        output = self.policy().predict(input_ids, positions, temperatures, logits_to_keep, **inputs)
        mark_cache(output.cache, added, temperatures)

        parts = dict(output)
        if output.hidden_states:
            parts["hidden_states"] = tuple(layer[:, shift:] for layer in output.hidden_states)
        if output.attentions:
            parts["attentions"] = tuple(layer[..., shift:, int(added.any()) :] for layer in output.attentions)
        if labels is not None:
            parts["loss"] = self.loss_function(output.logits, labels, output["logits"].shape[-1], **loss_options)
        output = CausalLMOutputWithPast(**parts)
        return output.to_tuple() if return_dict is False else output

    def _score_full_context(self, input_ids: Tensor, temperatures: Tensor) -> CausalLMOutputWithPast:
        """Score rows that leave the start token no position, as lm-evaluation-harness sends them, in two passes."""
        warnings.warn(
            "These rows fill the context, and the temperature prefix needs a position, so the last token's logits do "
            f"not see the first token. Rows of up to {input_ids.shape[1] - 1} tokens avoid that, and a second pass.",
            stacklevel=2,
        )
        earlier = self.forward(input_ids[:, :-1], long_horizon_temperature=temperatures).logits
        last = self.forward(input_ids[:, 1:], long_horizon_temperature=temperatures, logits_to_keep=1).logits
        return CausalLMOutputWithPast(logits=torch.cat([earlier, last], 1))

    def _place_slots(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        temperatures: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new ids and the whole mask, both with any start tokens, and the rows that were given one."""
        added = cached_slots(cache, temperatures)
        if cache is None or added is None:
            rows = add_start_tokens(input_ids, mask, self.config.start_token_id)
            check_position_ids(position_ids, torch.ones_like(input_ids) if mask is None else mask)
            return rows
        shape = (len(input_ids), int(cache.get_seq_length()) - int(added.any()) + input_ids.shape[1])
        mask = input_ids.new_ones(shape) if mask is None else mask.long()
        if mask.shape != shape:
            raise ValueError(f"`attention_mask` must cover the cached and the new tokens, with the shape {shape}.")
        check_position_ids(position_ids, mask)
        return input_ids, unmask_slots(mask, added), added


if __name__.startswith("lhts_hf."):  # a checkpoint's copy of this code is found through its `auto_map`
    AutoConfig.register(LHTSConfig.model_type, LHTSConfig, exist_ok=True)
    AutoModelForCausalLM.register(LHTSConfig, LHTSForCausalLM, exist_ok=True)
