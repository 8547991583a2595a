"""Which options of `generate` work with a temperature prefix and with particles."""

import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from torch import Tensor

from ..model.configuration import LHTSConfig

Options = dict[str, Any]  # keywords of `generate`, or fields of a generation config

# Each option is listed with the value that switches it off. None switches off all of them.
_REFUSED: Options = {
    "assistant_model": None,
    "assistant_early_exit": None,
    "custom_generate": None,
    "guidance_scale": 1,
    "inputs_embeds": None,
    "token_healing": False,
    "token_type_ids": None,
}
_REFUSED_WITH_PARTICLES: Options = {
    "num_beams": 1,
    "cache": None,
    "prompt_lookup_num_tokens": None,
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "watermarking_config": None,
}
_CHANGE_THE_TARGET: Options = {
    "top_k": 0,
    "top_p": 1,
    "top_h": None,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "prefix_allowed_tokens_fn": None,
    "logits_processor": [],
}


def _in_use(options: Options, off_values: Options) -> str:
    names = [k for k, off in off_values.items() if options.get(k) is not None and (off is None or options[k] != off)]
    return ", ".join(f"`{name}`" for name in names)


def is_harness_call(stopping_criteria: Iterable[object] | None) -> bool:
    """Say whether lm-evaluation-harness is the caller, as its stopping criteria show."""
    return any(type(criterion).__module__.startswith("lm_eval.") for criterion in stopping_criteria or ())


def check_options(options: Options) -> None:
    """Refuse what no way of decoding supports."""
    size = options.get("num_particles")
    if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1):
        raise ValueError(f"`num_particles` must be a whole number of at least 1, not {size!r}.")
    if options.get("reward") is not None:
        raise ValueError(
            "A reward reads text, and this `generate` has only token ids. Use `LLM(model).generate(prompts, "
            "SamplingParams(reward=...))` from lhts_hf."
        )
    if refused := _in_use(options, _REFUSED):
        raise ValueError(f"{refused} cannot be used with a temperature prefix. Call `generate` without it.")
    if options.get("cache_implementation") == "paged":
        raise ValueError('`cache_implementation="paged"` cannot be used with a temperature prefix. Use another cache.')


def check_plain_options(own: Options) -> None:
    """Warn of the settings that a call gave for particles or the search, when it runs neither."""
    if unused := _in_use(own, {"length_policy": None, "neutral_repeats": 0, "length_bonus": None}):
        warnings.warn(f"{unused} has an effect only with `num_particles`.", stacklevel=4)


def check_particle_options(options: Options, myopic_temperatures: Tensor) -> None:
    """Refuse what particles and the search cannot do. The remedy depends on what made the call run them."""
    is_greedy = myopic_temperatures == 0
    problem = None
    if is_greedy.any() and not is_greedy.all():
        problem = "`temperature=0` for only some of the rows"
    elif refused := _in_use(options, _REFUSED_WITH_PARTICLES):
        problem = f"This value of {refused}"
    if problem and options.get("num_particles") is not None:
        raise ValueError(f"{problem} cannot be used with `num_particles`. Remove one of the two.")
    if problem:
        raise ValueError(
            f"{problem} cannot be used with the particles that give an untrained model its "
            "`long_horizon_temperature`. Remove it, or train the model. For ordinary temperature, pass `temperature` "
            "in place of `long_horizon_temperature`."
        )
    if is_greedy.all():  # the search ranks by the processed scores, so it undoes nothing
        return
    if changing := _in_use(options, _CHANGE_THE_TARGET):
        warnings.warn(
            f"With {changing}, particles may no longer sample p^(1/T): tokens that are ruled out leave the target, "
            "and the weights undo any softer penalty. To change the target, give lhts_hf's `LLM` a `reward` or a "
            "penalty in its `SamplingParams`.",
            stacklevel=4,
        )


def training_remark(config: LHTSConfig | None, temperatures: Tensor) -> str | None:
    """Return a warning if the model was not trained for plain sampling at these temperatures."""
    tempered = temperatures if config is not None and not config.is_base_at_one else temperatures[temperatures != 1]
    if len(tempered) == 0:
        return None
    if config is None or config.trained_temperatures is None:
        return "This model has had no training step yet, so its q_T has not learned to look ahead."
    low, high = config.trained_temperatures
    if tempered.min() > low - 1e-6 and tempered.max() < high + 1e-6:
        return None
    return (
        f"`long_horizon_temperature` is outside the trained range, {low:g} to {high:g}. Stay within it, or pass "
        "`num_particles` to correct toward the true target."
    )


def warn_about_training(config: LHTSConfig, temperatures: Tensor) -> None:
    if remark := training_remark(config, temperatures):
        warnings.warn(remark, stacklevel=4)
