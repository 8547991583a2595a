"""Drawing outputs from a sampler, with the sums that the tempered ELBO needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from ..lm.decoding import Decoder, is_end, pick, reference_body
from ..lm.frozen_linear import FrozenLinear
from ..lm.network import OutputHead, evaluation_mode
from ..lm.prefix import Rows, pad_left
from ..lm.smc import PairedDecoder, sample_particles
from ..model import LHTSForCausalLM

_NOISE_STRIDE = 4099


@dataclass(frozen=True)
class Sampler:
    """q_T, or p if `long_horizon_temperature` is None, then a myopic temperature, then top-p."""

    long_horizon_temperature: float | None = None
    myopic_temperature: float = 1.0
    top_p: float = 1.0


@dataclass
class Draws:
    """One entry for each output. Outputs of one prompt are next to each other."""

    tokens: list[list[int]] = field(default_factory=list)
    end_token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # log p(output)
    # The next two are summed over the vocabulary at each step, which lowers their noise. Particles have neither.
    expected_log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    log_normalizers: list[float] = field(default_factory=list)  # particles only

    def elbo(self, temperature: float, length_cost: float) -> np.ndarray:
        """Unbiased estimates of E[log p / T - length_cost * length - log q], or log Z-hat, which bounds it below."""
        if self.log_normalizers:
            return np.array(self.log_normalizers)
        lengths = np.array([len(row) for row in self.tokens])
        return np.array(self.expected_log_probs) / temperature + np.array(self.entropies) - length_cost * lengths


@dataclass
class Experiment:
    """Prompts and the settings that every sampler shares.

    Samplers also share their random numbers, as Gumbel noise, so they write the same text until they disagree. That
    makes their paired differences less noisy.
    """

    model: LHTSForCausalLM
    prompts: list[list[int]]
    max_new_tokens: int
    end_token_ids: list[int]
    batch_size: int = 64
    seed: int = 0
    on_progress: Callable[[int], Any] = lambda rows: None

    def _batches(self, copies: int, batch_size: int) -> Iterator[tuple[int, Rows]]:
        rows = [prompt for prompt in self.prompts for _ in range(copies)]
        for begin in range(0, len(rows), batch_size):
            part = rows[begin : begin + batch_size]
            yield begin, pad_left(part, self.model.config.start_token_id, self.model.device)
            self.on_progress(len(part))

    def draw(self, sampler: Sampler, samples_per_prompt: int = 1) -> Draws:
        draws = Draws(end_token_ids=self.end_token_ids)
        with evaluation_mode(self.model), FrozenLinear():
            heads = PairedDecoder.heads_of(self.model)
            for begin, rows in self._batches(samples_per_prompt, self.batch_size):
                self._draw_batch(sampler, rows, heads, torch.Generator(self.model.device), begin, draws)
        return draws

    def _draw_batch(
        self, sampler: Sampler, rows: Rows, heads: list[OutputHead], generator: torch.Generator, begin: int, into: Draws
    ) -> None:
        generator.manual_seed(int(np.random.SeedSequence([self.seed, begin]).generate_state(1)[0]))
        count, device, temperature = len(rows.input_ids), rows.input_ids.device, sampler.long_horizon_temperature
        temperatures = torch.full((count,), temperature or 1.0, device=device)
        decoder: Any
        if temperature is None:
            decoder = Decoder(reference_body(self.model.reference().network), *rows[:2], temperatures)
        else:
            decoder = PairedDecoder(self.model, *rows[:2], temperatures, heads)
        running = torch.arange(count, device=device)
        sums = torch.zeros(3, count, dtype=torch.float64)
        tokens = torch.full((count, self.max_new_tokens), -1, device=device)
        for step in range(self.max_new_tokens):
            log_p, log_q = decoder.log_probs() if temperature else (heads[0](decoder.hidden).log_softmax(-1),) * 2
            if sampler.myopic_temperature != 1:
                log_q = (log_q / sampler.myopic_temperature).log_softmax(-1)
            if sampler.top_p < 1:
                warper: Any = TopPLogitsWarper(sampler.top_p, filter_value=-1e4)  # finite, so that 0 * log 0 is 0
                log_q = warper(None, log_q).log_softmax(-1)
            chosen = (log_q + _gumbel_noise(count, log_q.shape[1], generator)[running]).argmax(-1)
            q = log_q.exp()
            terms = (pick(log_p, chosen), (q * log_p).sum(-1), -q.mul_(log_q).sum(-1))
            sums[:, running.cpu()] += torch.stack(terms).cpu()
            tokens[running, step] = chosen
            going = ~is_end(chosen, self.end_token_ids)
            if step + 1 == self.max_new_tokens or not going.any():
                break
            if not going.all():
                running, chosen = running[going], chosen[going]
                decoder.select(going.nonzero()[:, 0])
            decoder.advance(chosen)
        into.tokens += [row[row >= 0].tolist() for row in tokens]
        for values, target in zip(sums, (into.log_probs, into.expected_log_probs, into.entropies), strict=True):
            target += values.tolist()

    def draw_particles(
        self, temperature: float, num_particles: int, myopic: bool, samples_per_prompt: int = 1
    ) -> Draws:
        """One pool for each output. The proposal is q_T, or with `myopic` the myopic distribution."""
        draws, device = Draws(end_token_ids=self.end_token_ids), self.model.device
        pools = max(1, self.batch_size // num_particles)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(self.seed)
            for _, rows in self._batches(num_particles * samples_per_prompt, pools * num_particles):
                width = rows.input_ids.shape[1]

                def should_stop(ids: Tensor, scores: Any, width: int = width) -> Tensor:
                    return is_end(ids[:, -1], self.end_token_ids) | (ids.shape[1] - width >= self.max_new_tokens)

                temperatures = torch.full((len(rows.input_ids),), temperature, device=device)
                prompts = (rows.input_ids, rows.attention_mask)
                output: Any = sample_particles(
                    self.model, prompts, temperatures, num_particles, None, should_stop, -1, myopic
                )
                draws.tokens += [row[row >= 0].tolist() for row in output.sequences[:, width:]]
                draws.log_probs += output.log_probs.tolist()
                draws.log_normalizers += output.log_normalizer.tolist()
        return draws


def _gumbel_noise(count: int, size: int, generator: torch.Generator) -> Tensor:
    """(count, size) standard Gumbel noise, independent within each row.

    With a large vocabulary the rows are windows of one vector, far apart: a whole table would cost as much as the
    model's own pass. Two rows then share values only between unrelated tokens.
    """
    stride = min(size, _NOISE_STRIDE)
    uniforms = torch.rand(size + stride * (count - 1), generator=generator, device=generator.device)
    # log1p keeps the precision near 0, where the largest values come from. Half a step keeps it off 0.
    return uniforms.add_(2**-25).neg_().log1p_().neg_().log_().neg_().unfold(0, size, stride)
