"""The choices that depend on the data as well as on the arguments."""

from dataclasses import dataclass

import datasets
from transformers import PreTrainedTokenizerBase

from ..core.temperatures import TemperatureSchedule
from ..data.preparing import Prepared, first_row
from ..data.tokenizing import TEMPERATURE, RowTokenizer, is_prompt_only
from ..inference.prompts import row_tokenizer
from ..lm.model_prefix import check_context
from ..model import LHTSForCausalLM
from .options import DEFAULT_RANGE, LHTSOptions

_DEFAULT_MAX_LENGTH = 1024
_DEFAULT_NEW_TOKENS = 48
_MAX_TEMPERATURE_SET = 16


@dataclass
class DataPlan:
    source: str
    max_new_tokens: int
    tokenize: RowTokenizer


def choose_source(options: LHTSOptions, dataset: Prepared | None) -> str:
    has_completions = dataset is not None and not is_prompt_only(first_row(dataset))
    if options.sample_source == "corpus" and not has_completions:
        raise ValueError(
            '`sample_source="corpus"` needs a data set with text or completions. Give one, or leave '
            "`sample_source` unset to sample from the base model."
        )
    sampled = "reference" if options.estimator == "paper" else "myopic"
    return options.sample_source or ("corpus" if has_completions else sampled)


def plan_data(
    options: LHTSOptions, model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase | None, dataset: Prepared | None
) -> DataPlan:
    source = choose_source(options, dataset)
    limit = model.config.context_length
    max_length = options.max_length or min(limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
    check_context(max_length, limit, "Lower `max_length`.")
    room = max_length - 1 if dataset is None else max_length // 2  # prompts need their share
    if source != "corpus" and room < _DEFAULT_NEW_TOKENS and isinstance(dataset, datasets.Dataset):
        prompt = row_tokenizer(model, tokenizer, max_length=max_length - room, prompt_length=options.prompt_length)
        room = max_length - max(len(piece["input_ids"]) for row in dataset for piece in prompt(row))
    new_tokens = 0 if source == "corpus" else options.max_new_tokens or min(_DEFAULT_NEW_TOKENS, room)
    check_context(new_tokens + 1, limit, "Lower `max_new_tokens`.")
    if new_tokens >= max_length:
        raise ValueError(f"`max_new_tokens={new_tokens}` does not fit in `max_length={max_length}`. Raise the latter.")
    tokenize = row_tokenizer(
        model,
        tokenizer,
        max_length=max_length - new_tokens,
        prompt_length=None if source == "corpus" else options.prompt_length,
        strict_limit=limit,
        split_input_ids=options.max_length is not None,
    )
    return DataPlan(source, new_tokens, tokenize)


def choose_schedule(options: LHTSOptions, dataset: object) -> TemperatureSchedule:
    """The temperatures of the data's own column if it has one and is no stream, else those of the arguments."""
    if isinstance(dataset, datasets.Dataset) and TEMPERATURE in dataset.column_names:
        values = [round(value, 6) for value in dataset.unique(TEMPERATURE)]
        return TemperatureSchedule(values, continuous=len(values) > _MAX_TEMPERATURE_SET)
    if options.temperatures is not None:
        return TemperatureSchedule(options.temperatures, continuous=False)
    return TemperatureSchedule(
        options.temperature_range or DEFAULT_RANGE, continuous=True, coarse=options.sample_source == "model"
    )
