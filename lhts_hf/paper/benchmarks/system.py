"""What a benchmark measures: a model at one long horizon temperature, with or without particles."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ...evaluation.samples import ParticleSampler, Sampler
from ...evaluation.sampling import Engine
from ...lm.model_prefix import check_context
from ...model import LHTSForCausalLM


class Output(NamedTuple):
    tokens: list[int]  # with the token that stopped it, if one did
    log_prob: float  # under q_T before any myopic temperature, or with particles under p


@dataclass
class System:
    model: LHTSForCausalLM
    tokenizer: PreTrainedTokenizerBase
    long_horizon_temperature: float
    num_particles: int | None = None
    shortened: int = 0  # prompts that lost their beginning to the context

    def encode(self, text: str, new_tokens: int) -> list[int]:
        """The start token and as much of the end of `text` as leaves room for `new_tokens`."""
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        limit = self.model.config.context_length
        check_context(new_tokens + 2, limit, "Lower `max_new_tokens`.")
        room = len(ids) if limit is None else limit - new_tokens - 1
        self.shortened += len(ids) > room
        return [*self.model.config.start_tokens, *ids[max(0, len(ids) - room) :]] or self.model.config.empty_prompt

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @cached_property
    def line_breaks(self) -> list[int]:
        """The tokens that hold a line break."""
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return [token for token, text in enumerate(texts) if "\n" in text]

    @property
    def _suppressed(self) -> tuple[int, ...]:
        """Such as Quark's control tokens."""
        return tuple(self.model.generation_config.suppress_tokens or ())

    def generate(
        self, prompts: list[list[int]], myopic_temperatures: list[float], new_tokens: int, stops: list[int], seed: int
    ) -> list[Output]:
        """One output for each prompt, at its own myopic temperature, all in one batch."""
        temperature = self.long_horizon_temperature
        rows = len(prompts) * (self.num_particles or 1)
        engine = Engine(self.model, new_tokens, [*stops, *self.model.end_token_ids], rows, seed, paired=False)
        if self.num_particles:
            cost = engine.length_cost(prompts, temperature, None)
            samples = engine.sample(prompts, ParticleSampler(temperature, self.num_particles, cost))
        else:
            sampler = Sampler(temperature, tuple(myopic_temperatures), forbidden=self._suppressed, scored=False)
            samples = engine.sample(prompts, sampler)
        return list(map(Output, samples.tokens, samples.log_probs))

    def reference_log_probs(self, prompts: list[list[int]], continuations: list[list[int]]) -> list[float]:
        """log p of each continuation after its prompt."""
        return Engine(self.model, 0, [], len(prompts)).score(prompts, continuations, self._suppressed)
