"""What a run trains on: its sample source, its tokenized rows and its temperatures."""

from dataclasses import asdict
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from ..core.temperatures import TemperatureSchedule
from ..data.preparing import as_dataset, first_row, tokenize_dataset
from ..data.rows import is_chat
from ..data.tokenizing import TEMPERATURE, RowTokenizer
from ..files import Json
from ..lm.model_prefix import check_context
from ..model import LHTSForCausalLM
from .arguments import LHTSTrainingArguments
from .choosing import check_pool_settings, choose_source
from .pool_files import POOL, PoolSettings, vocabulary_digest
from .pool_rows import number_copies, pool_rows, pool_settings

_DEFAULT_MAX_LENGTH = 1024
_DEFAULT_NEW_TOKENS = 48
_MAX_TEMPERATURE_SET = 16
_STEPS_PER_SAMPLED_EPOCH = 100


class Plan:
    """Reads a run's data, and fills in the arguments that depend on it.

    Attributes:
        rows: the tokenized training data.
        given_pools: what made the pools that the data holds, if it holds any.
    """

    def __init__(
        self, args: LHTSTrainingArguments, model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase | None, data: Any
    ) -> None:
        self.args = args
        self.model = model
        self.tokenizer = tokenizer
        self.given_pools = pool_settings(data)
        self._data: Any = None
        self.is_chat = False
        if self.given_pools is not None:
            self._data = pool_rows(data, model, vocabulary_digest(tokenizer))
            self.is_chat = self.given_pools.chat
        elif data is not None:
            self._data = as_dataset(data)
            self.is_chat = is_chat(first_row(self._data)) and bool(getattr(tokenizer, "chat_template", ""))
        self.choice = choose_source(args, self._data)
        self.max_new_tokens, self.tokenize = self._fit_lengths()
        self.rows = self._data if self.given_pools else self.tokenized(self._data, endless=True)
        self.settle({})

    @property
    def source(self) -> str:
        return self.choice.source.name

    @property
    def length_policy(self) -> str:
        """The policy that the model records. It stores the stepwise one as "neutral" with no costs."""
        made = self.given_pools if self.choice.source.pooled else None
        return "exact" if made is not None and made.length_policy == "exact" else self.args.length_policy

    @property
    def reads_length_costs(self) -> bool:
        """False if all pools are given, as their weights hold the costs already."""
        return not (self.given_pools and self.choice.source.pooled)

    def settle(self, resumed: Json) -> None:
        """Choose the source, and all that was left to its defaults. `resumed` are a checkpoint's own settings."""
        args = self.args
        self.choice = choose_source(args, self._data, resumed.get("sample_source"))
        source = self.choice.source
        made = self.given_pools if source.pooled else None
        if made is not None:
            check_pool_settings(args, made, self._data.unique(TEMPERATURE))
            self.max_new_tokens = made.max_new_tokens
        args.fill_defaults(source, resumed if made is None else {**resumed, **asdict(made)})

        if self._data is None:
            step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            starts = [self.model.config.empty_prompt] * (step * _STEPS_PER_SAMPLED_EPOCH)
            self.rows = datasets.Dataset.from_dict({"input_ids": starts, "labels": starts})
        elif self.given_pools is not None:
            self.rows = self._data if source.pooled else self._data.remove_columns([POOL, TEMPERATURE])
        self.rows = number_copies(self.rows, source.pooled)
        self.schedule = self._schedule(resumed)

    def pool_settings(self) -> PoolSettings:
        """The settings of the pools that this run makes. Each has its own temperature in place of this one."""
        return PoolSettings(
            model=self.model.config.base_model_name_or_path,
            vocabulary=vocabulary_digest(self.tokenizer),
            chat=self.is_chat,
            long_horizon_temperature=1.0,
            num_particles=int(self.args.num_particles),
            length_policy=self.args.length_policy,
            neutral_repeats=int(self.args.neutral_repeats),
            max_new_tokens=self.max_new_tokens,
            stop=list(self.args.stop_strings or ()),
        )

    def announcement(self) -> str:
        """The mode that the run chose, why, and how to get the other one."""
        source, reason, other = self.choice
        low, high = self.schedule.low, self.schedule.high
        temperatures = f"from {low:g} to {high:g}" if low < high else f"= {low:g}"
        reach = f"{self.args.num_particles} particles" if source.pooled else f"horizon {self.args.horizon}"
        settings = f'`sample_source="{source.name}"`, T {temperatures}, {reach}'
        return f"Training on {source.summary} ({settings}), because {reason}. {other}".strip()

    def tokenized(self, data: Any, endless: bool = False) -> Any:
        """A data set, or a dict of them, as this run reads it."""
        if data is None:
            return None
        if isinstance(data, dict):
            return {name: self.tokenized(part) for name, part in data.items()}
        if pool_settings(data) is not None:
            if not self.choice.source.samples:
                raise ValueError("Pools are tempered already, so they cannot evaluate a run on a corpus. Give text.")
            return pool_rows(data, self.model, vocabulary_digest(self.tokenizer))
        with self.args.main_process_first():
            return tokenize_dataset(as_dataset(data), self.tokenize, endless)

    def _row_tokenizer(self, **sizes: Any) -> RowTokenizer:
        model = self.model
        size = model.get_input_embeddings().weight.shape[0]
        start = model.config.start_token_id
        return RowTokenizer(
            self.tokenizer, start, model.end_token_ids, size, empty_prompt=model.config.empty_prompt, **sizes
        )

    def _fit_lengths(self) -> tuple[int, RowTokenizer]:
        """How many tokens are sampled, and the tokenizer of rows that leaves room for them."""
        args = self.args
        samples = self.choice.source.samples
        data = None if self.given_pools else self._data
        limit = self.model.config.context_length
        max_length = args.max_length or min(limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
        check_context(max_length, limit, "Lower `max_length`.")
        room = max_length - 1 if data is None else max_length // 2  # prompts need their share
        if samples and room < _DEFAULT_NEW_TOKENS and isinstance(data, datasets.Dataset):
            prompt = self._row_tokenizer(max_length=max_length - room, prompt_length=args.prompt_length)
            room = max_length - max(len(piece["input_ids"]) for row in data for piece in prompt(row))
        new_tokens = (args.max_new_tokens or min(_DEFAULT_NEW_TOKENS, room)) if samples else 0
        check_context(new_tokens + 1, limit, "Lower `max_new_tokens`.")
        if new_tokens >= max_length:
            raise ValueError(
                f"`max_new_tokens={new_tokens}` does not fit in `max_length={max_length}`. Raise the latter."
            )
        return new_tokens, self._row_tokenizer(
            max_length=max_length - new_tokens,
            prompt_length=args.prompt_length if samples else None,
            strict_limit=limit,
            split_input_ids=args.max_length is not None,
        )

    def _schedule(self, resumed: Json) -> TemperatureSchedule:
        """The temperatures of the data's own column if it has one and is no stream, else those that were asked for."""
        args = self.args
        source = self.choice.source
        if isinstance(self.rows, datasets.Dataset) and TEMPERATURE in self.rows.column_names:
            values = [round(value, 6) for value in self.rows.unique(TEMPERATURE)]
            return TemperatureSchedule(values, continuous=len(values) > _MAX_TEMPERATURE_SET)
        if args.temperatures is not None:
            return TemperatureSchedule(args.temperatures, continuous=False)
        kept = None if args.temperature_range else resumed.get("temperatures")  # the ends, around the bins' centres
        if kept and kept[0] == kept[1]:
            return TemperatureSchedule(kept, continuous=False)
        shares_openings = source.is_far_sighted or (source.samples and self._data is not None)
        return TemperatureSchedule(
            args.temperature_range or kept or source.temperature_range,
            continuous=True,
            coarse=resumed.get("coarse_temperatures", shares_openings),
            by_gain=source.is_far_sighted,
        )
