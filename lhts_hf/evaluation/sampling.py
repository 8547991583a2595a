"""The engine: batches of prompts through the decoding loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TopPLogitsWarper

from ..inference.stopping import StoppingRows, StopRule, stopped_slots
from ..lm.decode_loop import Prediction
from ..lm.decode_pools import NO_TOKEN
from ..lm.decode_torch import decode
from ..lm.decode_vocabulary import draw, pick
from ..lm.generate_particles import check_room
from ..lm.model_network import evaluation_mode
from ..lm.model_prefix import Prompts, Rows, pad_left
from ..lm.particles_length import CALIBRATION_SAMPLES, choose_length_policy, neutral_costs
from ..lm.particles_method import DistinctParticles
from ..lm.sampling_beams import BeamSearch
from ..lm.sampling_rules import Rules
from ..lm.sampling_traces import Choose, IndependentRows
from ..model import LHTSForCausalLM
from .elbo import _gumbel_noise
from .samples import BeamSampler, ParticleSampler, Sampler, Samples, Weighted

_NOISE_STRIDE = 4099
_SCORED_AT_ONCE = 256  # tokens, to bound the table of logits
_NEVER = -1e4  # the log-probability of a token that is ruled out. It is finite, so that 0 * log 0 is 0.


@dataclass
class Engine:
    """A model, and the settings that every sampler shares. Prompts are token ids.

    With `paired`, samplers share their random numbers as Gumbel noise, so they write the same text until they disagree.
    That makes their differences less noisy.
    """

    model: LHTSForCausalLM
    max_new_tokens: int
    end_token_ids: Sequence[int]
    batch_size: int = 64  # rows, so a pool of K particles counts K times
    seed: int = 0
    paired: bool = True
    on_progress: Callable[[int], object] = lambda rows: None
    stop: StopRule | None = None  # ends an output, as the end tokens do

    def sample(
        self, prompts: Sequence[list[int]], sampler: Sampler | ParticleSampler | BeamSampler, copies: int = 1
    ) -> Samples:
        """`copies` outputs for each prompt."""
        samples = Samples(end_token_ids=self.end_token_ids)
        repeated = [prompt for prompt in prompts for _ in range(copies)]
        if isinstance(sampler, ParticleSampler):
            self._add_pools(samples, repeated, sampler)
        elif isinstance(sampler, BeamSampler):
            self._add_beams(samples, repeated, sampler.num_beams)
        else:
            self._add_rows(samples, repeated, sampler)
        return samples

    def score(
        self, prompts: Sequence[list[int]], outputs: Sequence[list[int]], forbidden: Sequence[int] = ()
    ) -> list[float]:
        """log p of each output after its prompt, among the tokens that are not `forbidden`."""
        reference = self.model.reference()
        totals: list[float] = []
        for begin, batch in self._batches(prompts, 1.0):
            rows = [torch.tensor([*row, NO_TOKEN]) for row in outputs[begin : begin + len(batch.input_ids)]]
            tokens = pad_sequence(rows, batch_first=True, padding_value=NO_TOKEN).long()
            method = IndependentRows(_follow(tokens, forbidden), tokens.shape[1], [NO_TOKEN])
            totals += decode(method, batch, reference).tables()[2].sum(1).tolist()
        return totals

    def score_at_once(self, prompts: Sequence[list[int]], outputs: Sequence[list[int]]) -> list[float]:
        """As `score`, in one pass for each output. That is quicker where outputs are long and prompts share little."""
        reference = self.model.reference()
        totals = []
        with evaluation_mode(reference.network):
            for prompt, output in zip(prompts, outputs, strict=True):
                ids = reference.place(torch.tensor([prompt + output]))
                hidden = reference.hidden_states(ids[:, :-1], torch.ones_like(ids[:, :-1]), torch.ones(1))
                parts = (table[0, table.shape[1] - len(output) :].split(_SCORED_AT_ONCE) for table in (hidden, ids))
                steps = [pick(reference.head(h).log_softmax(-1), t.to(h.device)) for h, t in zip(*parts, strict=True)]
                totals.append(float(torch.cat(steps).double().sum()))
        return totals

    def length_cost(self, prompts: Sequence[list[int]], temperature: float, policy: str | None) -> float | None:
        """mu under a length policy, by default the model's. `prompts` calibrate it if that is needed."""
        policy = choose_length_policy(self.model.config, policy)
        if policy != "neutral":
            return 0.0 if policy == "exact" else None
        return float(neutral_costs(self.model, self._rows(prompts[:CALIBRATION_SAMPLES]), torch.tensor([temperature])))

    def elbo_length_cost(self, prompts: Sequence[list[int]], temperature: float) -> float:
        """mu of the ELBO's target. The stepwise policy has no ELBO, so the neutral one stands in for it."""
        return (
            self.length_cost(prompts, temperature, "exact" if self.model.config.length_policy == "exact" else "neutral")
            or 0.0
        )

    def _rows(self, prompts: Sequence[list[int]]) -> Rows:
        return pad_left(list(prompts), self.model.config.start_token_id)

    def _batches(
        self, prompts: Sequence[list[int]], temperature: float, rows_each: int = 1
    ) -> Iterator[tuple[int, Prompts]]:
        size = max(1, self.batch_size // rows_each)
        for begin in range(0, len(prompts), size):
            part = prompts[begin : begin + size]
            yield begin, self._rows(part).at(torch.full((len(part),), temperature))
            self.on_progress(len(part) * rows_each)

    def _add_rows(self, samples: Samples, prompts: list[list[int]], sampler: Sampler) -> None:
        temperature = sampler.long_horizon_temperature
        policies = [self.model.reference()] if sampler.scored or temperature is None else []
        policies += [] if temperature is None else [self.model.policy()]
        myopic = torch.tensor(sampler.myopic_temperature).expand(len(prompts))
        for begin, batch in self._batches(prompts, temperature or 1.0):
            own = myopic[begin : begin + len(batch.input_ids)]
            choose = self._chooser(sampler, own, begin, policies[0].head.weight.device)
            method = StoppingRows(choose, self.max_new_tokens, self.end_token_ids, stop=self.stop)
            trace = decode(method, batch, *policies)
            live, tokens, *terms = (table.cpu() for table in trace.tables())
            samples.tokens += [row[kept].tolist() for row, kept in zip(tokens, live, strict=True)]
            samples.rows += (len(policies) * live.sum(1)).tolist()
            for term, sums in zip(
                terms, (samples.log_probs, samples.expected_log_probs, samples.entropies), strict=True
            ):
                sums += term.double().sum(1).tolist()

    def _chooser(self, sampler: Sampler, myopic: Tensor, first_row: int, device: torch.device) -> Choose:
        """How one batch draws its tokens. `myopic` is each row's myopic temperature."""
        noise = torch.Generator(device).manual_seed(
            int(np.random.SeedSequence([self.seed, first_row]).generate_state(1)[0])
        )
        plain = torch.Generator().manual_seed(self.seed + first_row)
        uniforms = torch.rand(len(myopic), self.max_new_tokens, generator=plain).to(device)
        is_sharpened = bool((myopic != 1).any())
        myopic = myopic.to(device)

        def choose(prediction: Prediction, running: Tensor, step: int) -> Sequence[Tensor]:
            running = running.to(device, non_blocking=True)
            log_p = _without(prediction.log_p, sampler.forbidden)
            log_q = _without(prediction.log_q, sampler.forbidden)
            likeliest = log_q.argmax(-1)
            if is_sharpened:
                log_q = (log_q / myopic[running, None].clamp(min=1e-6)).log_softmax(-1)
            if sampler.top_p < 1:
                log_q = TopPLogitsWarper(sampler.top_p, filter_value=_NEVER)(None, log_q).log_softmax(-1)
            q = log_q.exp()
            if self.paired:
                drawn = (log_q + _gumbel_noise(len(myopic), log_q.shape[1], noise)[running]).argmax(-1)
            else:
                drawn = draw(q, uniforms[running, step])
            tokens = torch.where(myopic[running] > 0, drawn, likeliest)
            return tokens, pick(log_p, tokens), (q * log_p).sum(-1), -q.mul_(log_q).sum(-1)

        return choose

    def _add_beams(self, samples: Samples, prompts: list[list[int]], size: int) -> None:
        reference = self.model.reference()
        check_room(reference, 1, size)
        for _, batch in self._batches(prompts, 1.0, size):
            method = BeamSearch(
                size,
                Rules(
                    self.max_new_tokens, self.end_token_ids, should_stop=self.stop and partial(stopped_slots, self.stop)
                ),
            )
            beams = decode(method, batch, reference)
            samples.tokens += [_unpadded(row) for row in beams.ended.tokens[:, 0].tolist()]
            samples.log_probs += beams.ended.log_probs[:, 0].tolist()
            samples.rows += beams.rows_run.tolist()

    def _add_pools(self, samples: Samples, prompts: list[list[int]], sampler: ParticleSampler) -> None:
        size = sampler.num_particles
        steered = sampler.steered and self.model.config.kind != "untrained"
        policies = [self.model.reference(), self.model.policy()][: 1 + steered]
        check_room(policies[0], 1, size)
        generator = torch.Generator().manual_seed(self.seed)
        for _, batch in self._batches(prompts, sampler.long_horizon_temperature, size):
            costs = None if sampler.length_cost is None else torch.full_like(batch.temperatures, sampler.length_cost)
            rules = Rules(
                self.max_new_tokens,
                self.end_token_ids,
                should_stop=self.stop and partial(stopped_slots, self.stop),
                uniforms=lambda pools, count: torch.rand(pools, count, dtype=torch.float64, generator=generator),
                length_costs=costs,
            )
            method = DistinctParticles(size, rules, sampler.neutral_repeats, steered, sampler.run_on)
            state = decode(method, batch, *policies)
            pool, winners, log_normalizers = method.result(state)
            samples.tokens += [_unpadded(row) for row in winners.tokens[:, 0].tolist()]
            samples.log_probs += winners.log_probs[:, 0].tolist()
            samples.rows += (len(policies) * state.rows_run).tolist()
            samples.log_normalizers += log_normalizers.tolist()
            for rows, weights in zip(pool.tokens.tolist(), pool.log_weights.exp().tolist(), strict=True):
                samples.pools.append([Weighted(_unpadded(r), w) for r, w in zip(rows, weights, strict=True) if w > 0])


def _unpadded(tokens: list[int]) -> list[int]:
    return [token for token in tokens if token != NO_TOKEN]


def _without(log_probs: Tensor, forbidden: Sequence[int]) -> Tensor:
    if not forbidden:
        return log_probs
    return log_probs.index_fill(1, torch.tensor(forbidden, device=log_probs.device), _NEVER).log_softmax(-1)


def _follow(tokens: Tensor, forbidden: Sequence[int]) -> Choose:
    """Take the given `tokens`, (rows, steps), and keep their log p. A row ends once its next token is NO_TOKEN."""

    def choose(prediction: Prediction, running: Tensor, step: int) -> Sequence[Tensor]:
        given, following = tokens[running, step : step + 2].to(prediction.log_p.device).T[[0, -1]]
        log_probs = pick(_without(prediction.log_p, forbidden), given.clamp(min=0)).masked_fill(given == NO_TOKEN, 0)
        return given.masked_fill(following == NO_TOKEN, NO_TOKEN), log_probs

    return choose
