"""`generate` with both temperatures."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from .generation_options import check_options, check_particle_options, warn_about_training
from .length import calibrate_length_costs
from .prefix import Rows, add_start_tokens, cached_slots, check_context, check_position_ids, mark_cache
from .processors import LHTSLogitsProcessor, StreamerWithoutPrefix, WithoutPrefix
from .smc import sample_particles
from .temperatures import Temperature, as_temperatures

_DEFAULT_NEW_TOKENS = 20  # as in transformers


@dataclass
class _Call:
    """What the overrides below need to know about the running `generate` call."""

    rows: Rows
    caller_mask: Tensor
    num_particles: int | None


def sampling_defaults(base: GenerationConfig) -> GenerationConfig:
    """The base model's generation config, changed to sample from the whole of q_T."""
    config = copy.deepcopy(base)
    for name in ("top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "repetition_penalty"):
        setattr(config, name, None)
    # The temperature is set because `pipeline` would otherwise choose 0.7.
    config.do_sample, config.top_k, config.temperature, config._from_model_config = True, 0, 1.0, False
    return config


def _length_options(options: dict[str, Any], own_max_length: bool, rows: Rows, limit: int | None) -> dict[str, int]:
    """The length options, moved by the prefix's column, after checking that the result fits the context."""
    longest, width = int(rows.attention_mask.sum(1).max()), rows.input_ids.shape[1] - rows.shift
    new_tokens, max_length = options.get("max_new_tokens"), options.get("max_length")
    changed = {"min_length": options["min_length"] + rows.shift} if options.get("min_length") else {}
    if new_tokens is None:
        new_tokens = _DEFAULT_NEW_TOKENS if max_length is None else max_length - width
        if limit is not None and not own_max_length:  # a default length gives way to the context
            new_tokens = min(new_tokens, max(1, limit - longest))
        changed["max_length"] = width + rows.shift + new_tokens
    check_context(longest + new_tokens, limit, "Shorten the prompt, or lower `max_new_tokens` or `max_length`.")
    return changed


def _hide_prefix(output: Any, width: int) -> Any:
    """Drop the added column from what `generate` returns. `width` is that of the prompt with the column."""
    if isinstance(output, Tensor):
        return output[:, 1:]
    for name in ("sequences", "particles"):
        if name in output:
            output[name] = output[name][..., 1:]
    for name, first_key in (("hidden_states", 0), ("attentions", 1)):
        if output.get(name):
            output[name] = tuple(
                tuple(part[..., int(part.shape[-2] == width + step) :, first_key:] for part in layers)
                for step, layers in enumerate(output[name])
            )
    return output


class LHTSGenerationMixin(GenerationMixin):
    config: Any
    generation_config: Any
    language_model: Any
    device: Any

    def resolve_temperatures(self, value: Temperature | None, rows: int) -> Tensor:
        if value is None:
            value = getattr(self.generation_config, "long_horizon_temperature", None)
        return as_temperatures(1.0 if value is None else value, "long_horizon_temperature", rows)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        *,
        long_horizon_temperature: Temperature | None = None,
        temperature: Temperature | None = None,
        num_particles: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Generate as in transformers, by default sampling with no top-k.

        Args:
            long_horizon_temperature: T of the target p^(1/T), one value or one per row. Defaults to the field of that
                name in the generation config, else 1.
            temperature: ordinary temperature on top of q_T, one value or one per row. 0 is greedy.
            num_particles: correct q_T toward the target with this many particles for each returned sequence. With
                `return_dict_in_generate=True` the result also holds the weights and the estimate of log Z.
        """
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        own = {k: v for k, v in vars(generation_config).items() if v is not None} if generation_config else {}
        own.update(kwargs, logits_processor=logits_processor)
        named = {"long_horizon_temperature": long_horizon_temperature, "temperature": temperature}
        own.update({k: v for k, v in {**named, "num_particles": num_particles}.items() if v is not None})
        options = {**vars(self.generation_config), **own}
        check_options(options)

        input_ids, mask = self._prompt(inputs, kwargs, options)
        rows = add_start_tokens(input_ids, mask, self.config.start_token_id)
        temperatures = self.resolve_temperatures(options.get("long_horizon_temperature"), len(mask)).to(mask.device)
        given = options.get("temperature")
        myopic = as_temperatures(1.0 if given is None else given, "temperature", len(mask), allow_zero=True)
        changed: dict[str, Any] = _length_options(
            options, own.get("max_length") is not None, rows, self.config.context_length
        )
        changed["temperature"] = 1.0
        cached_slots(kwargs.get("cache"), temperatures)

        num_particles = options.get("num_particles")
        if num_particles is None:
            warn_about_training(self.config, temperatures)
        else:
            check_particle_options(num_particles, options, myopic)
            changed["num_return_sequences"] = (options.get("num_return_sequences") or 1) * int(num_particles)
        processors = LogitsProcessorList(logits_processor or [])
        if (myopic == 0).all() and (options.get("num_return_sequences") or 1) == 1:
            changed["do_sample"] = False
        elif options.get("do_sample") and (myopic != 1).any():
            processors.append(LHTSLogitsProcessor(myopic))

        if rows.shift:
            stopping_criteria = StoppingCriteriaList(map(WithoutPrefix, stopping_criteria or []))
            if kwargs.get("streamer") is not None:
                kwargs["streamer"] = StreamerWithoutPrefix(kwargs["streamer"])
        if generation_config is None:
            kwargs.update(changed)
        else:  # transformers wants options in the config or in keywords, not in both
            generation_config = copy.deepcopy(generation_config)
            vars(generation_config).update(changed)
            kwargs = {name: value for name, value in kwargs.items() if name not in changed}
        output = super().generate(
            pad(input_ids, (rows.shift, 0), value=self.config.start_token_id),
            generation_config,
            processors,
            stopping_criteria,
            attention_mask=rows.attention_mask,
            _temperatures=temperatures,
            _call=_Call(rows, mask, num_particles),
            **kwargs,
        )
        for cache in (kwargs.get("cache"), getattr(output, "cache", None)):
            mark_cache(cache, rows.added, temperatures)
        return _hide_prefix(output, rows.input_ids.shape[1]) if rows.shift else output

    def _prompt(self, inputs: Tensor | None, kwargs: dict[str, Any], options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Take the prompt's ids and mask out of `kwargs`, filling in what is missing as transformers does."""
        input_ids, mask = kwargs.pop("input_ids", None), kwargs.pop("attention_mask", None)
        if inputs is not None and input_ids is not None:
            raise ValueError("Give the prompt once: as the first argument or as `input_ids`.")
        input_ids = inputs if input_ids is None else input_ids
        if input_ids is None:
            input_ids, mask = torch.tensor([[self.config.start_token_id]], device=self.device), None
        input_ids = input_ids.to(self.device, torch.long)  # a tokenizer makes float ids of an empty prompt
        if mask is None:
            pad_token_id, ends = options.get("pad_token_id"), options.get("eos_token_id")
            others = [None, self.config.start_token_id, *(ends if isinstance(ends, list) else [ends])]
            mask = torch.ones_like(input_ids) if pad_token_id in others else input_ids != pad_token_id
        mask = mask.to(input_ids)
        if mask.ndim == 2 and mask.shape[1] and (mask.any(1) & (mask[:, -1] == 0)).any():
            raise ValueError('The prompts are padded on the right. Tokenize them with `padding_side="left"`.')
        check_position_ids(kwargs.pop("position_ids", None), mask)
        return input_ids, mask

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, _call: _Call | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        return self.language_model.prepare_inputs_for_generation(input_ids, **kwargs)

    def _get_logits_processor(  # type: ignore[override]
        self, generation_config: GenerationConfig, **kwargs: Any
    ) -> LogitsProcessorList:
        """Build the processors for the caller's layout, so that penalties never count the prefix."""
        call = (kwargs.get("model_kwargs") or {}).get("_call")
        if call is None or not call.rows.shift:
            return super()._get_logits_processor(generation_config, **kwargs)  # type: ignore[misc]
        config: Any = copy.copy(generation_config)
        config.max_length, config.min_length = config.max_length - 1, max((config.min_length or 0) - 1, 0)
        mask = call.caller_mask.repeat_interleave(max(config.num_beams, config.num_return_sequences), 0)
        kwargs["input_ids_seq_length"] -= 1
        kwargs["encoder_input_ids"] = kwargs["encoder_input_ids"][:, 1:]
        kwargs["model_kwargs"] = {"attention_mask": None if mask.all() else mask}
        processors = super()._get_logits_processor(config, **kwargs)  # type: ignore[misc]
        return LogitsProcessorList([WithoutPrefix(processors)] if processors else [])

    def _sample(  # type: ignore[override]
        self: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: StoppingCriteriaList,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        call = kwargs.get("_call")
        if call is None or call.num_particles is None:
            return super()._sample(input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)  # type: ignore[misc]
        calibrate_length_costs(self, call.rows)
        prompts = [part.repeat_interleave(generation_config.num_return_sequences, 0) for part in call.rows[:2]]
        width, pad_token = input_ids.shape[1], generation_config._pad_token_tensor

        def as_given(sequences: Tensor) -> Tensor:
            """Put back the caller's padding, in place of the start tokens that the model reads."""
            return torch.cat([input_ids, sequences[:, width:]], 1)

        output = sample_particles(
            self,
            (prompts[0], prompts[1]),
            kwargs["_temperatures"],
            int(call.num_particles),
            (lambda ids, scores: logits_processor(as_given(ids), scores)) if logits_processor else None,
            lambda ids, scores: stopping_criteria(as_given(ids), scores),
            self.config.start_token_id if pad_token is None else int(pad_token),
        )
        output.sequences[:, :width] = input_ids[:: call.num_particles]
        output["particles"][..., :width] = input_ids[:: call.num_particles, None]
        return output if generation_config.return_dict_in_generate else output.sequences
