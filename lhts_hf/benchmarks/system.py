"""What a benchmark measures: a model at one long horizon temperature, with or without particles."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..evaluation.samplers import Experiment
from ..lm.decoding import Decoder, draw, is_end, pick, reference_body
from ..lm.frozen_linear import FrozenLinear
from ..lm.length import calibrate_length_costs
from ..lm.network import OutputHead, evaluation_mode
from ..lm.prefix import check_context, pad_left
from ..model import LHTSForCausalLM


class Output(NamedTuple):
    tokens: list[int]  # with the token that stopped it, if one did
    log_prob: float  # under q_T before any myopic temperature, or with particles under p


@dataclass
class System:
    model: LHTSForCausalLM
    tokenizer: Any
    long_horizon_temperature: float
    num_particles: int | None = None
    shortened: int = 0  # prompts that lost their beginning to the context
    _products: FrozenLinear = field(default_factory=FrozenLinear)

    def encode(self, text: str, new_tokens: int) -> list[int]:
        """The start token and as much of the end of `text` as leaves room for `new_tokens`."""
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        limit = self.model.config.context_length
        check_context(new_tokens + 2, limit, "Lower `max_new_tokens`.")
        room = len(ids) if limit is None else limit - new_tokens - 1
        self.shortened += len(ids) > room
        return [self.model.config.start_token_id, *ids[max(0, len(ids) - room) :]]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    @cached_property
    def line_breaks(self) -> list[int]:
        """The tokens that hold a line break."""
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return [token for token, text in enumerate(texts) if "\n" in text]

    @cached_property
    def _head(self) -> OutputHead:
        return OutputHead.of(self.model.language_model)

    @cached_property
    def _reference_head(self) -> OutputHead:
        return OutputHead.of(self.model.reference().network)

    def _decoder(self, body: Any, prompts: list[list[int]], temperature: float) -> Decoder:
        rows = pad_left(prompts, self.model.config.start_token_id, self.model.device)
        temperatures = torch.full((len(prompts),), temperature, device=self.model.device)
        return Decoder(body, rows.input_ids, rows.attention_mask, temperatures)

    def _log_probs(self, logits: Tensor) -> Tensor:
        if suppressed := self.model.generation_config.suppress_tokens:  # such as Quark's control tokens
            logits[:, suppressed] = -torch.inf
        return logits.log_softmax(-1)

    def generate(
        self, prompts: list[list[int]], myopic_temperatures: list[float], new_tokens: int, stops: list[int], seed: int
    ) -> list[Output]:
        """One output for each prompt, at its own myopic temperature. Equal prompts are encoded once."""
        model, device, stops = self.model, self.model.device, [*stops, *self.model.end_token_ids]
        if self.num_particles:
            return self._particles(prompts, new_tokens, stops, seed)
        myopic = torch.tensor(myopic_temperatures, device=device)[:, None]
        uniforms = torch.rand(len(prompts), new_tokens, generator=torch.Generator().manual_seed(seed)).to(device)
        tokens = torch.full((len(prompts), new_tokens), -1, device=device)
        totals, running = torch.zeros(len(prompts), device=device), torch.arange(len(prompts), device=device)
        skip = self.long_horizon_temperature if model.config.myopic_skip else 1
        with evaluation_mode(model), self._products:
            decoder = self._decoder(model.policy().body, prompts, self.long_horizon_temperature)
            for step in range(new_tokens):
                log_q = self._log_probs(self._head(decoder.hidden) / skip)
                drawn = draw((log_q / myopic[running].clamp(min=1e-4)).softmax(-1), uniforms[running, step, None])
                tokens[running, step] = chosen = torch.where(myopic[running, 0] > 0, drawn[:, 0], log_q.argmax(-1))
                totals[running] += pick(log_q, chosen)
                going = ~is_end(chosen, stops)
                if step + 1 == new_tokens or not going.any():
                    break
                if not going.all():
                    running, chosen = running[going], chosen[going]
                    decoder.select(going.nonzero()[:, 0])
                decoder.advance(chosen)
        return [Output(row[row >= 0].tolist(), total) for row, total in zip(tokens, totals.tolist(), strict=True)]

    def _particles(self, prompts: list[list[int]], new_tokens: int, stops: list[int], seed: int) -> list[Output]:
        model, size = self.model, self.num_particles or 1
        # On the empty prompt, so that the target does not depend on which batch comes first.
        calibrate_length_costs(model, pad_left([[]], model.config.start_token_id, model.device))
        experiment = Experiment(model, prompts, new_tokens, stops, size * len(prompts), seed)
        draws = experiment.draw_particles(self.long_horizon_temperature, size, myopic=False)
        return [Output(*pair) for pair in zip(draws.tokens, draws.log_probs, strict=True)]

    def reference_log_probs(self, prompts: list[list[int]], continuations: list[list[int]]) -> list[float]:
        """log p of each continuation after its prompt. Equal prompts are encoded once."""
        reference, width = self.model.reference().network, max(map(len, continuations))
        tokens = torch.tensor([row + [-1] * (width - len(row)) for row in continuations], device=self.model.device)
        totals = torch.zeros(len(prompts), device=tokens.device)
        with evaluation_mode(reference), self._products:
            head, decoder = self._reference_head, self._decoder(reference_body(reference), prompts, 1.0)
            for step, column in enumerate(tokens.T):
                totals += pick(self._log_probs(head(decoder.hidden)), column.clamp(min=0)).masked_fill(column < 0, 0)
                if step + 1 < width:
                    decoder.advance(column.clamp(min=0))
        return totals.tolist()
