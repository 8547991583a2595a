"""What the engine needs to know of a model, whatever runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..files import Json
from ..lm.configuration import LHTSConfig
from ..lm.decode_loop import Predictor


@dataclass(kw_only=True, eq=False)
class Backend(ABC):
    name: str
    tokenizer: PreTrainedTokenizerBase
    start_token_id: int | None  # put before every prompt
    empty_prompt: list[int]
    end_token_ids: list[int]
    vocabulary_size: int
    context_length: int | None
    config: LHTSConfig | None = None  # None for a model that only another engine can run, which is never trained
    defaults: Mapping[str, Any] = field(default_factory=dict)  # its generation config

    @property
    def is_trained(self) -> bool:
        return self.config is not None and self.config.kind != "untrained"

    @abstractmethod
    def predictor(self, spare_tokens: int = 0) -> Predictor:
        """A predictor with no rows. It may keep `spare_tokens` of ended rows cached, for later prompts."""

    @abstractmethod
    def check_room(self, replies: int, rows_each: int) -> None:
        """Refuse a batch that cannot fit, and name the limit."""

    @abstractmethod
    def identity(self) -> Json:
        """All that the model's replies depend on, by name, so that a resumed run can refuse what has changed."""

    @abstractmethod
    def score(self, prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[float]:
        """log p of each reply after its prompt, under the base model."""

    @abstractmethod
    def neutral_cost(self, prompts: Sequence[list[int]], temperature: float) -> float:
        """mu of the neutral length policy: the model's own, or else calibrated on the first of `prompts`."""

    def length_cost(self, prompts: Sequence[list[int]], temperature: float, policy: str | None) -> float | None:
        """mu under a length policy. None for the stepwise one, which needs none."""
        if policy == "neutral":
            return self.neutral_cost(prompts, temperature)
        return 0.0 if policy == "exact" else None
