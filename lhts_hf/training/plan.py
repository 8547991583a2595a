"""Work out what a run trains on, which is its sample source, its tokenized rows and its temperatures."""

from dataclasses import asdict
from typing import Any, NamedTuple

import datasets
from transformers import PreTrainedTokenizerBase

from ..core.temperatures import TemperatureSchedule
from ..data.preparing import as_dataset, first_row, tokenize_dataset
from ..data.rows import is_chat
from ..data.tokenizing import IGNORED, TEMPERATURE, Row, RowTokenizer
from ..files import Json
from ..hf.modeling import LHTSForCausalLM
from ..inference.rewards import Reward, reward_identity
from ..model.prefix import check_context
from ..model.start_token import added_opening
from ..sampling.repeats import ngram_size
from .arguments import LHTSTrainingArguments
from .choosing import check_pool_settings, choose_source
from .extra_columns import extra_names, tokenize_keeping
from .pool_files import POOL, PoolSettings, vocabulary_digest
from .pool_rows import number_copies, pool_rows, pool_settings
from .short_strings import is_document, string_length

_DEFAULT_MAX_LENGTH = 1024
_DEFAULT_NEW_TOKENS = 48
_MAX_TEMPERATURE_SET = 16
_PREFIX_LEARNING_RATE = 0.03
_STEPS_PER_SAMPLED_EPOCH = 100


class RowRules(NamedTuple):
    """These rules say how a run turns its data into rows. A checkpoint records them, so a resume sees the same rows.

    Attributes:
        whole_prompts: Whether a prompt is cut only to a `max_length` that the user gave.
        both_openings: Whether the prefix is trained both on a text's first token and on the empty prompt.
        foreign_opening: "text" or "empty", if the corpus is unlike the base model's samples in that one of the two.
        string_length: The number of tokens that holds a whole output, if the model writes only short strings.
    """

    whole_prompts: bool = True
    both_openings: bool = True
    foreign_opening: str | None = None
    string_length: int | None = None


class Plan:
    """Reads a run's data, and fills in the arguments that depend on it.

    Attributes:
        rows: The tokenized training data.
        given_pools: The settings of the pools that the data holds, if it holds any.
        max_new_tokens: The longest reply that training samples, which is 0 on a corpus.
        reward: The user's reward, which enters the pools that the run makes.
    """

    def __init__(
        self,
        args: LHTSTrainingArguments,
        model: LHTSForCausalLM,
        tokenizer: PreTrainedTokenizerBase | None,
        data: Any,
        reward: Reward | None = None,
    ) -> None:
        self.args = args
        self.model = model
        self.tokenizer = tokenizer
        self.reward = reward
        self.reward_identity = reward_identity(reward)
        self.given_pools = pool_settings(data)
        self._given_data = data
        self._data: Any = None
        self.is_chat = False
        if self.given_pools is not None:
            self._data = pool_rows(data, model, vocabulary_digest(tokenizer), self._kept_columns(data, True))
            self.is_chat = self.given_pools.chat
        elif data is not None:
            self._data = as_dataset(data)
            self.is_chat = is_chat(first_row(self._data)) and bool(getattr(tokenizer, "chat_template", ""))
        elif not model.config.empty_prompt:
            raise ValueError(
                "This model has no BOS or EOS token to begin its samples with. Give a data set, the model's tokenizer, "
                "or a `start_token_id`."
            )
        self.choice = choose_source(args, self._data, reward=reward)
        self.has_documents = data is not None and not self.given_pools and is_document(first_row(self._data))
        self.read_rows(RowRules())
        self.settle({})

    def read_rows(self, rules: RowRules) -> None:
        """Tokenize the training data by these rules and the model's start token. `settle` must follow."""
        self.rules = rules
        self.max_new_tokens = self._fit_new_tokens()
        self.rows = self._data if self.given_pools else self._tokenize(self._given_data, self._data, endless=True)

    @property
    def looks_for_short_strings(self) -> bool:
        """Whether any default of this run would change for a model of short strings."""
        if self._data is None:
            return self.args.max_new_tokens is None
        return self.has_documents and not self.args.is_given("prompt_length")

    def find_string_length(self) -> int | None:
        return string_length(self.model, self.tokenizer, self._data) if self.looks_for_short_strings else None

    @property
    def prompt_length(self) -> int:
        """How many of a document's first tokens are its prompt."""
        is_whole = self.rules.string_length and not self.args.is_given("prompt_length")
        return 0 if is_whole else int(self.args.prompt_length)

    @property
    def reply_tokens(self) -> int:
        """The longest reply that is sampled to measure the model. A run on a corpus has one too."""
        return self.max_new_tokens or self.args.max_new_tokens or self.rules.string_length or _DEFAULT_NEW_TOKENS

    @property
    def varies_openings(self) -> bool:
        """Whether the rows alone would put the prefix in only one of its two places."""
        config = self.model.config
        has_two_places = config.start_token_id is None and config.empty_prompt and not added_opening(self.tokenizer)
        shows_one_place = self._data is None or (self.has_documents and not self.choice.source.samples)
        return self.rules.both_openings and bool(has_two_places) and shows_one_place

    def prompt_of(self, input_ids: list[int], labels: list[int]) -> list[int]:
        """Return the prompt to measure a tokenized row by. A short document gives the empty one, to be scored whole."""
        config = self.model.config
        if self.choice.source.samples:
            return input_ids
        masked = next((index for index, label in enumerate(labels) if label != IGNORED), len(labels))
        if masked > 1 or not self.has_documents:
            return input_ids[:masked] or config.empty_prompt
        kept = len(config.start_tokens) + self.prompt_length
        return input_ids[:kept] if kept and len(input_ids) > kept + 1 else config.empty_prompt or input_ids[:1]

    @property
    def source(self) -> str:
        return self.choice.source.name

    @property
    def _step_rows(self) -> int:
        return self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size

    @property
    def run_rows(self) -> float:
        """How many rows the whole run trains on, counting each again in each epoch."""
        args = self.args
        return args.max_steps * self._step_rows if args.max_steps > 0 else args.num_train_epochs * len(self.rows)

    @property
    def length_policy(self) -> str:
        """The policy that the model records. It stores the stepwise one as "neutral" with no costs."""
        made = self.given_pools if self.choice.source.pooled else None
        return "exact" if made is not None and made.length_policy == "exact" else self.args.length_policy

    @property
    def reads_length_costs(self) -> bool:
        """Whether the run needs length costs. It does not if its pools are given, as their weights hold the costs."""
        return not (self.given_pools and self.choice.source.pooled)

    @property
    def prefix_learning_rate(self) -> float | None:
        """The temperature prefix's own learning rate, or None if it shares that of the other weights."""
        if self.args.prefix_learning_rate is not None:
            return self.args.prefix_learning_rate
        config = self.model.config
        reads_prefix_alone = not config.is_base_at_one and not config.myopic_skip
        default = _PREFIX_LEARNING_RATE if reads_prefix_alone and not self.args.algorithm_1 else None
        return self._resumed.get("prefix_learning_rate", default)

    def settle(self, resumed: Json) -> None:
        """Choose the source, and all that was left to its defaults. `resumed` are a checkpoint's own settings."""
        args = self.args
        self._resumed = resumed
        self.choice = choose_source(args, self._data, resumed.get("sample_source"), self.reward)
        source = self.choice.source
        made = self.given_pools if source.pooled else None
        if made is not None:
            check_pool_settings(args, made, self._data.unique(TEMPERATURE))
            self.max_new_tokens = made.max_new_tokens
        repeats = ngram_size(len(self.model.get_input_embeddings().weight))
        args.fill_defaults(source, resumed if made is None else {**resumed, **asdict(made)}, repeats)

        if self._data is None:
            starts = [self.model.config.empty_prompt] * (self._step_rows * _STEPS_PER_SAMPLED_EPOCH)
            self.rows = datasets.Dataset.from_dict({"input_ids": starts, "labels": starts})
        elif self.given_pools is not None:
            self.rows = self._data if source.pooled else self._data.remove_columns([POOL, TEMPERATURE])
        self.rows = number_copies(self.rows, source.pooled)
        self.schedule = self._schedule(resumed)

    def pool_settings(self) -> PoolSettings:
        """Return the settings of the pools that this run makes. Each pool replaces the temperature with its own."""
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
        """Say which sample source the run chose, why, and how to get the likeliest alternative."""
        source, reason, other = self.choice
        low, high = self.schedule.low, self.schedule.high
        temperatures = f"from {low:g} to {high:g}" if low < high else f"= {low:g}"
        reach = f"{self.args.num_particles} particles" if source.pooled else f"horizon {self.args.horizon}"
        settings = f'`sample_source="{source.name}"`, T {temperatures}, {reach}'
        lines = [f"Training on {source.summary} ({settings}), because {reason}. {other}".strip()]
        if self.rules.string_length:
            lines.append(
                f"The model writes short strings, so they are sampled whole, up to {self.reply_tokens} tokens."
            )
        elif self.has_documents and source.samples:
            lines.append(f"The rows are documents, so each gives its first {self.prompt_length} tokens as a prompt.")
        return "\n".join(lines)

    def tokenized(self, data: Any) -> Any:
        """Tokenize a data set, or a dict of them, by this run's rules."""
        if data is None:
            return None
        if isinstance(data, dict):
            return {name: self.tokenized(part) for name, part in data.items()}
        if pool_settings(data) is not None:
            if not self.choice.source.samples:
                raise ValueError("Pools are tempered already, so they cannot evaluate a run on a corpus. Give text.")
            return pool_rows(data, self.model, vocabulary_digest(self.tokenizer))
        return self._tokenize(data, as_dataset(data), endless=False)

    def _tokenize(self, given: Any, prepared: Any, endless: bool) -> Any:
        """Tokenize the data that was `given`. `prepared` is the same as a `datasets` object, without extra columns."""
        if given is None:
            return None
        tokenize = self._row_tokenizer(first_row(prepared), self.max_new_tokens)
        if names := self._kept_columns(given, False):
            return tokenize_keeping(given, tokenize, names, endless)
        with self.args.main_process_first():
            return tokenize_dataset(prepared, tokenize, endless)

    def _kept_columns(self, data: Any, has_pools: bool) -> list[str]:
        return [] if self.args.remove_unused_columns else extra_names(data, has_pools)

    @property
    def _max_length(self) -> int:
        return self.args.max_length or self._default_max_length

    @property
    def _default_max_length(self) -> int:
        return min(self.model.config.context_length or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)

    def _row_tokenizer(self, first: Row, new_tokens: int) -> RowTokenizer:
        """Build the tokenizer for rows of the same kind as `first`. It leaves room for `new_tokens` after a prompt."""
        args = self.args
        limit = self.model.config.context_length
        if not self.rules.whole_prompts:
            cuts = args.max_length is not None or "input_ids" not in first
        else:  # the command's smaller default is only for documents
            cuts = args.is_given("max_length") or (args.max_length is not None and is_document(first))
        return RowTokenizer.of(
            self.model,
            self.tokenizer,
            max_length=(self._max_length if cuts else self._default_max_length) - new_tokens,
            prompt_length=self.prompt_length if self.choice.source.samples else None,
            strict_limit=limit and limit - new_tokens,
            split_input_ids=cuts,
        )

    def _fit_new_tokens(self) -> int:
        """Return how many tokens training samples. In a small context, the default shrinks to fit the prompts."""
        limit = self.model.config.context_length
        max_length = self._max_length
        check_context(max_length, limit, "Lower `max_length`.")
        if not self.choice.source.samples:
            return 0
        new_tokens = self.args.max_new_tokens or min(self.rules.string_length or _DEFAULT_NEW_TOKENS, self._room())
        check_context(new_tokens + 1, limit, "Lower `max_new_tokens`.")
        if new_tokens >= max_length:
            raise ValueError(
                f"`max_new_tokens={new_tokens}` does not fit in `max_length={max_length}`. Raise the latter."
            )
        return new_tokens

    def _room(self) -> int:
        """Return the most new tokens that a default may ask for."""
        data = self._data
        if data is None or self.given_pools or self.rules.string_length:
            return self._max_length - 1
        half = self._max_length // 2  # The other half is left for the prompts.
        if half >= _DEFAULT_NEW_TOKENS or not isinstance(data, datasets.Dataset):
            return half
        first = first_row(data)
        tokenize = self._row_tokenizer(first, half)
        if not tokenize.split_input_ids:
            tokenize = self._row_tokenizer(first, 1)
        pieces = (piece for number, row in enumerate(data, 1) for piece in tokenize(row, f"Row {number}"))
        return self._max_length - max(len(piece["input_ids"]) for piece in pieces)

    def _schedule(self, resumed: Json) -> TemperatureSchedule:
        """Take the temperatures from the data's own column, or from the settings if it has none or is a stream."""
        args = self.args
        source = self.choice.source
        if isinstance(self.rows, datasets.Dataset) and TEMPERATURE in self.rows.column_names:
            values = [round(value, 6) for value in self.rows.unique(TEMPERATURE)]
            return TemperatureSchedule(values, continuous=len(values) > _MAX_TEMPERATURE_SET)
        if args.temperatures is not None:
            return TemperatureSchedule(args.temperatures, continuous=False)
        # A checkpoint lists its lowest temperature, the centres of its bins, and its highest temperature.
        kept = None if args.temperature_range else resumed.get("temperatures")
        if kept and kept[0] == kept[1]:
            return TemperatureSchedule(kept, continuous=False)
        shares_openings = source.is_far_sighted or (source.samples and self._data is not None)
        return TemperatureSchedule(
            args.temperature_range or kept or source.temperature_range,
            continuous=True,
            coarse=resumed.get("coarse_temperatures", shares_openings),
            by_gain=source.is_far_sighted,
        )
