"""The settings that LHTS adds to `TrainingArguments`. This imports no torch, so that `--help` can read it quickly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..options import check_whole, checked_temperatures, option
from .sources import MODEL, SIBLINGS, SOURCES, SampleSource

_NEUTRAL_REPEATS = 2
_NUM_PARTICLES = 8
_LEAST = {
    "horizon": 1,
    "max_length": 2,
    "max_new_tokens": 1,
    "prompt_length": 0,
    "lookahead_rank": 0,
    "chunk_size": 1,
    "neutral_repeats": 0,
    "samples_per_prompt": 1,
    "num_particles": 1,
}


class Unset(int):
    """Marks a default, so that it can be told from the same number given on purpose."""


_Unset = Unset  # Stored training_args.bin files use this name.


@dataclass
class LHTSOptions:
    """Declares and checks the settings that `LHTSTrainingArguments` adds to those of `TrainingArguments`."""

    temperatures: list[float] | None = option(None, "The long horizon temperatures to train for, as a set.")
    temperature_range: list[float] | None = option(
        None,
        "The two ends of a continuous range to train instead. With neither, the range is 0.5 to 1 on the model's own "
        "samples, on particles and on siblings, and otherwise 0.7 to 1.1.",
    )
    horizon: int = option(
        Unset(3),
        "How many tokens each weight covers, its own included. 1 is myopic temperature. The default is "
        f"{MODEL.horizon} instead on the model's own samples, and {SIBLINGS.horizon} on siblings.",
    )
    log_weight_clip: float = option(3.0, "Log weights are clipped from above at this. inf turns clipping off.")
    kl_beta: float = option(0.0, "The weight of the KL term, which holds the model near myopic temperature or p.")
    estimator: str = option(
        "control_variate",
        "`paper` uses the importance weights of the paper's Algorithm 1. The default has less noise.",
        choices=("control_variate", "paper"),
    )
    algorithm_1: bool = option(
        False,
        "Follow the paper's Algorithm 1 exactly. This sets the paper's estimator and the exact length policy, and "
        "updates the running means before each step, which costs one more forward pass.",
    )
    prefix_learning_rate: float | None = option(
        None,
        "A learning rate for the temperature prefix alone, as if its input 1 - T were scaled to reach 1 over the "
        "trained range. By default it is 0.03 for a model that reads T through the prefix alone, and otherwise "
        "there is none.",
    )
    scaled_adapter: bool = option(
        True, "Scale a new LoRA adapter by 1 - T. If false, it is the same at every T, as the paper's full finetune is."
    )
    sample_source: str | None = option(
        None,
        "Where the replies come from. By default `corpus` if the data has them, `model` if it has prompts, "
        "`particles` if it has pools, and `myopic` with no data.",
        choices=tuple(SOURCES),
    )
    samples_per_prompt: int = option(
        Unset(1),
        "How many replies are sampled for each prompt of a batch. The default is "
        f"{MODEL.samples_per_prompt} on the model's own samples and on siblings.",
    )
    num_particles: int = option(Unset(_NUM_PARTICLES), "The size of each prompt's pool, when training on particles.")
    fresh_pools: bool = option(
        False, "Make new pools at each step, steered by the model as it learns. By default each is made once and kept."
    )
    length_policy: str = option(
        "neutral", "`exact` is p^(1/T) itself, which favours early stops at T < 1.", choices=("neutral", "exact")
    )
    neutral_repeats: int = option(
        Unset(_NEUTRAL_REPEATS),
        "Give no bonus for what follows a repeated n-gram of this size. A small vocabulary gets a larger default. 0 "
        "keeps the target exact, and is the default with the paper's estimator or the exact length policy.",
    )
    max_length: int | None = option(
        None,
        "The most tokens in a row. Longer prompts are cut. By default no prompt is cut, and a document is read in "
        "windows of the model's context, up to 1,024.",
    )
    max_new_tokens: int | None = option(
        None,
        "The most tokens in a sampled reply. By default it is 48, or for a model of short strings enough for a whole "
        "string.",
    )
    stop_strings: list[str] | None = option(None, "Texts that end a sampled reply. The command's flag is --stop.")
    prompt_length: int = option(
        Unset(11),
        "When sampling, a document gives this many of its first tokens as a prompt. For a model of short strings the "
        "default is 0.",
    )
    lookahead_rank: int | None = option(
        None,
        "The rank of an extra term before the output layer. The default is 0, for none, or 64 when LoRA trains on a "
        "corpus or on the base model's samples.",
    )
    chunk_size: int = option(128, "How many tokens' logits are held at once. This affects only memory and speed.")
    disable_dropout: bool = option(True, "Switch off the base model's dropout in the trained model too.")
    score_cache_dir: str | None = option(None, "A folder that keeps pools, and p's states on a corpus, for other runs.")
    overwrite_output_dir: bool = option(False, "Replace the model and checkpoints that `output_dir` already holds.")
    include_base: bool = option(
        False, "With `push_to_hub`, also upload the base model's weights. An adapter on a local base needs this."
    )

    def is_given(self, name: str) -> bool:
        """Say whether the user chose the setting `name`, for those whose default depends on the sample source."""
        return not isinstance(getattr(self, name), Unset | None)

    def fill_defaults(self, source: SampleSource, kept: Mapping[str, Any], repeats: int = _NEUTRAL_REPEATS) -> None:
        """Set each default from `kept`, the settings of a resumed run or a pool file, or else to suit `source`.

        `repeats` is the size of n-gram whose repeats chance does not explain, in the model's vocabulary.
        """
        is_plain_target = self.estimator == "paper" or self.length_policy == "exact"
        defaults = {
            "horizon": source.horizon,
            "neutral_repeats": 0 if is_plain_target else repeats,
            "samples_per_prompt": source.samples_per_prompt,
            "num_particles": _NUM_PARTICLES,
            "per_device_train_batch_size": source.batch_size,
        }
        for name, value in defaults.items():
            if hasattr(self, name) and not self.is_given(name):
                setattr(self, name, Unset(kept.get(name, value)))

    def check_lhts_options(self) -> None:
        for name, spec in LHTSOptions.__dataclass_fields__.items():
            value = getattr(self, name)
            choices = spec.metadata.get("choices")
            if value is None and spec.default is not None:
                raise ValueError(f"`{name}` cannot be None. Leave it out to get {spec.default!r}.")
            if choices and value is not None and value not in choices:
                raise ValueError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
        for name in ("temperatures", "temperature_range"):
            if getattr(self, name) is not None:
                setattr(self, name, checked_temperatures(name, getattr(self, name)))
        if (ends := self.temperature_range) is not None:
            if self.temperatures is not None:
                raise ValueError("Give `temperatures` or `temperature_range`, not both.")
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise ValueError(f"`temperature_range` must be a low and a higher temperature, not {ends}.")
        if self.algorithm_1:
            self.estimator = "paper"
            self.length_policy = "exact"
        source = SOURCES.get(self.sample_source or "")
        if source is not None:
            self.fill_defaults(source, {})
        for name, least in _LEAST.items():
            check_whole(name, getattr(self, name), least)
        if isinstance(self.stop_strings, str):
            self.stop_strings = [self.stop_strings]
        if not all(isinstance(text, str) and text for text in self.stop_strings or ()):
            raise ValueError(f"`stop_strings` must hold texts that are not empty, not {self.stop_strings!r}.")
        if not self.log_weight_clip > 0:
            raise ValueError(f"`log_weight_clip` must be above 0, or inf for none, not {self.log_weight_clip!r}.")
        if self.prefix_learning_rate is not None and not 0 <= self.prefix_learning_rate < math.inf:
            raise ValueError(f"`prefix_learning_rate` must be finite and 0 or more, not {self.prefix_learning_rate!r}.")
        if not 0 <= self.kl_beta < math.inf:
            raise ValueError(f"`kl_beta` must be finite and 0 or more, not {self.kl_beta!r}.")
        if self.neutral_repeats and self.is_given("neutral_repeats") and self.length_policy == "exact":
            raise ValueError(
                '`neutral_repeats` measures the bonus from the length cost. Use `length_policy="neutral"`.'
            )
        if self.estimator == "paper" and source is not None and source.tempered:
            raise ValueError(
                f'`estimator="paper"` needs samples of p, so it cannot use `sample_source="{self.sample_source}"`. '
                'Use "reference" or "corpus", or the default estimator.'
            )
