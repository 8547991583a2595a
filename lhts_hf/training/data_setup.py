"""The choices that depend on the data as well as on the arguments."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import datasets
from transformers import PreTrainedTokenizerBase

from ..core.temperatures import TemperatureSchedule
from ..data.preparing import Prepared, first_row
from ..data.tokenizing import TEMPERATURE, RowTokenizer, is_prompt_only
from ..files import Json
from ..inference.prompts import row_tokenizer
from ..lm.model_prefix import check_context
from ..model import LHTSForCausalLM
from .options import LHTSOptions
from .pool_files import PoolSettings
from .pools import pool_settings
from .sources import CORPUS, MODEL, MYOPIC, PARTICLES, REFERENCE, SOURCES, SampleSource

_DEFAULT_MAX_LENGTH = 1024
_DEFAULT_NEW_TOKENS = 48
_MAX_TEMPERATURE_SET = 16


@dataclass
class DataPlan:
    source: str
    max_new_tokens: int
    tokenize: RowTokenizer


class Choice(NamedTuple):
    """A run's sample source, with the words that tell the user of it."""

    source: SampleSource
    reason: str  # completes "because ..."
    other: str = ""  # how to get the likeliest alternative


def _how(source: SampleSource) -> str:
    return f'set `sample_source="{source.name}"` (--sample_source {source.name}).'


def _default_choice(options: LHTSOptions, data: Any, has_completions: bool) -> Choice:
    is_sharded = getattr(options, "fsdp", None) or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    on_prompts = REFERENCE if options.estimator == "paper" else PARTICLES if is_sharded else MODEL
    if has_completions:
        other = f"To use only their prompts, and sample the replies, {_how(on_prompts)}"
        return Choice(CORPUS, "the rows have text or answers", other)
    if options.estimator == "paper":
        return Choice(REFERENCE, "the paper's estimator needs them")
    if data is None:
        return Choice(MYOPIC, "there is no data set", f"To look further ahead, {_how(on_prompts)}")
    if is_sharded:
        return Choice(PARTICLES, "the rows are prompts, and a model that FSDP has sharded cannot sample")
    return Choice(MODEL, "the rows are prompts with no answers", f"To train on a search instead, {_how(PARTICLES)}")


def choose_source(options: LHTSOptions, data: Any, resumed: Json | None = None) -> Choice:
    """The source that was asked for, else that of the run whose settings are `resumed`, else what suits the data."""
    asked_for = SOURCES.get(options.sample_source or "")
    has_pools = pool_settings(data) is not None
    has_completions = data is not None and not has_pools and not is_prompt_only(first_row(data))
    if asked_for is CORPUS and has_pools:
        raise ValueError(
            'These replies come from particles, so `sample_source="corpus"` would temper them twice. Leave '
            "`sample_source` unset to train on their pools."
        )
    if asked_for is CORPUS and not has_completions:
        raise ValueError(
            '`sample_source="corpus"` needs a data set with text or completions. Give one, or leave '
            "`sample_source` unset to sample from the base model."
        )
    if asked_for is not None:
        choice = Choice(asked_for, "that was asked for")
    elif has_pools:
        choice = Choice(PARTICLES, "the rows hold pools", f"To use only their prompts, {_how(MODEL)}")
    else:
        choice = _default_choice(options, data, has_completions)
        earlier = SOURCES.get((resumed or {}).get("sample_source", ""))
        if earlier is not None and earlier.samples and choice.source.samples:
            choice = Choice(earlier, "the run that is resumed did")
    _check_source(options, choice.source, has_pools)
    return choice


def _check_source(options: LHTSOptions, source: SampleSource, has_pools: bool) -> None:
    """Refuse settings that this source would ignore."""
    if not source.pooled and (options.is_given("num_particles") or options.fresh_pools):
        raise ValueError(f"`num_particles` and `fresh_pools` are for pools. Remove them, or {_how(PARTICLES)}")
    if options.is_given("samples_per_prompt") and (source.pooled or not source.samples):
        raise ValueError(f'`samples_per_prompt` does not apply to `sample_source="{source.name}"`. Remove it.')
    if has_pools and source.pooled and options.fresh_pools:
        raise ValueError("The data holds its pools already. Remove `fresh_pools`, or give only the prompts.")
    if source.tempered and options.estimator == "paper":
        raise ValueError(f'`estimator="paper"` needs samples of p, so it cannot train on {source.summary}. Remove it.')


def check_pool_settings(options: LHTSOptions, made: PoolSettings) -> None:
    """Refuse settings that contradict those that the data's pools were made with."""
    given = {name: getattr(options, name) for name in ("num_particles", "neutral_repeats") if options.is_given(name)}
    if options.length_policy != LHTSOptions.length_policy:
        given["length_policy"] = options.length_policy
    for name, value in given.items():
        if value != getattr(made, name):
            raise ValueError(
                f"The pools were made with `{name}` = {getattr(made, name)!r}, not {value!r}. Remove that setting, or "
                "make the pools again."
            )


def plan_data(
    options: LHTSOptions,
    source: SampleSource,
    model: LHTSForCausalLM,
    tokenizer: PreTrainedTokenizerBase | None,
    dataset: Prepared | None,
) -> DataPlan:
    limit = model.config.context_length
    max_length = options.max_length or min(limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
    check_context(max_length, limit, "Lower `max_length`.")
    room = max_length - 1 if dataset is None else max_length // 2  # prompts need their share
    if source.samples and room < _DEFAULT_NEW_TOKENS and isinstance(dataset, datasets.Dataset):
        prompt = row_tokenizer(model, tokenizer, max_length=max_length - room, prompt_length=options.prompt_length)
        room = max_length - max(len(piece["input_ids"]) for row in dataset for piece in prompt(row))
    new_tokens = (options.max_new_tokens or min(_DEFAULT_NEW_TOKENS, room)) if source.samples else 0
    check_context(new_tokens + 1, limit, "Lower `max_new_tokens`.")
    if new_tokens >= max_length:
        raise ValueError(f"`max_new_tokens={new_tokens}` does not fit in `max_length={max_length}`. Raise the latter.")
    tokenize = row_tokenizer(
        model,
        tokenizer,
        max_length=max_length - new_tokens,
        prompt_length=options.prompt_length if source.samples else None,
        strict_limit=limit,
        split_input_ids=options.max_length is not None,
    )
    return DataPlan(source.name, new_tokens, tokenize)


def choose_schedule(options: LHTSOptions, source: SampleSource, dataset: object, resumed: Json) -> TemperatureSchedule:
    """The temperatures of the data's own column if it has one and is no stream, else those that were asked for."""
    if isinstance(dataset, datasets.Dataset) and TEMPERATURE in dataset.column_names:
        values = [round(value, 6) for value in dataset.unique(TEMPERATURE)]
        return TemperatureSchedule(values, continuous=len(values) > _MAX_TEMPERATURE_SET)
    if options.temperatures is not None:
        return TemperatureSchedule(options.temperatures, continuous=False)
    ends = options.temperature_range or resumed.get("temperatures") or source.temperature_range
    return TemperatureSchedule(ends, continuous=True, coarse=source.coarse)
