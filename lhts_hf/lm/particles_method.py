"""Distinct particles: the method of decoding that samples p^(1/T) with no training. See docs/method.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .decode_loop import Extension, Prediction
from .decode_pools import NO_TOKEN, Pool
from .decode_vocabulary import temper
from .model_prefix import Prompts
from .particles_repeats import ends_in_repeat
from .particles_selection import choose_children, chosen_tokens, find_candidates, log_chances

FLOOR = 0.04  # a particle with less than this share of an even split may be dropped
TWIST_DECAY = 0.5  # how much of what q_T thought of a particle's earlier tokens counts at the next step
MAX_DELAY = 16  # tokens by which a stream may lag
_FORBIDDEN = -1000.0  # a log-probability below this is a ban, written with a large number in place of -inf


class Particles(NamedTuple):
    """The state of all pools. The model runs one row for each filled slot of `live`, in order."""

    prompts: Tensor  # (pools, length), with NO_TOKEN for padding
    live: Pool
    ended: Pool
    twists: Tensor  # (pools, slots): the log of the factor between a live particle's priority and its weight
    plain_steps: Tensor  # (pools, slots, 2): the sum of log S, and the count, over steps that follow no repeat
    log_alive: Tensor  # (pools,): under the stepwise policy, the share of the target that has not ended
    log_normalizer: Tensor  # (pools,): under the stepwise policy, the sum of its costs so far
    rows_run: Tensor  # (pools,): the predictions made so far


class _Tables(NamedTuple):
    """One step's distributions over the vocabulary, on the device, for each running row."""

    log_myopic: Tensor  # -inf where a token is forbidden
    log_proposal: Tensor  # the priorities within the row
    log_normalizers: Tensor  # (rows,): log S
    log_allowed: Tensor  # (rows,): the myopic probability of the tokens that are not forbidden


@dataclass
class DistinctParticles:
    """Chooses among all (particle, next token) pairs without replacement, so that no prefix is run twice.

    Args:
        branches: K, the number of slots in a pool.
        length_costs: mu for each pool, which is 0 for the exact policy. None is the stepwise policy.
        steered: whether the prediction's `log_q` is a trained q_T, which then sets the priorities.
        run_on: under the stepwise policy, keep every ended output with its share, as a vote needs. Otherwise whether
            to stop is drawn as soon as outputs end.
        process: from the live pool and log q_T, the scores that set the priorities. -inf forbids a token.
        should_stop: from the new live pool and each slot's parent slot, which slots have ended, (pools, slots).
        on_final: is given the tokens that are final so far, (pools, steps), after every step.
    """

    branches: int
    max_new_tokens: int
    end_token_ids: Sequence[int]
    length_costs: Tensor | None
    neutral_repeats: int = 0
    steered: bool = False
    run_on: bool = False
    process: Callable[[Pool, Tensor], Tensor] | None = None
    should_stop: Callable[[Pool, Tensor], Tensor] | None = None
    on_final: Callable[[Tensor], None] | None = None
    generator: torch.Generator | None = None

    def init(self, prompts: Prompts) -> Particles:
        pools = len(prompts.input_ids)
        live = Pool.empty(pools, self.branches)
        live.log_weights[:, 0] = 0
        zeros = torch.zeros(pools, self.branches, 2, dtype=torch.float64)
        ids = prompts.input_ids.masked_fill(prompts.attention_mask == 0, NO_TOKEN)
        ended = Pool.empty(pools, self.branches)
        return Particles(ids, live, ended, zeros[..., 0], zeros, zeros[:, 0, 0], zeros[:, 0, 0], zeros[:, 0, 0].long())

    def step(self, state: Particles, prediction: Prediction) -> tuple[Particles, Extension]:
        running = state.live.filled
        rows = running.flatten().cumsum(0).view_as(running) - 1  # each filled slot's running row
        is_last = state.live.tokens.shape[2] + 1 >= self.max_new_tokens
        tables = self._tables(state.live, prediction, is_last)

        # An end token takes no slot. At the last step every child ends, so there it is a token like any other.
        ends = [] if is_last else [t for t in dict.fromkeys(self.end_token_ids) if 0 <= t < prediction.log_p.shape[1]]
        end_ids = torch.tensor(ends, dtype=torch.long).to(prediction.log_p.device, non_blocking=True)
        summary = [tables.log_normalizers[:, None], tables.log_allowed[:, None]]
        summary += [tables.log_myopic[:, end_ids], prediction.log_p[:, end_ids]]
        candidates = find_candidates(tables.log_proposal.index_fill_(1, end_ids, -math.inf), self.branches)
        summary.append(candidates.log_scores)
        by_slot = torch.cat(summary, 1).cpu().double()[rows].masked_fill(~running[..., None], -math.inf)
        log_s, log_allowed, end_myopic, end_log_probs, log_scores = by_slot.split([p.shape[1] for p in summary], 2)

        state = self._reweight(state, log_s[..., 0], log_allowed[..., 0])
        if ends:
            state = self._end_by_token(state, ends, end_myopic, end_log_probs, log_allowed)

        live = state.live
        log_parents = live.log_weights if is_last else live.log_weights + state.twists
        log_priorities = log_parents[..., None] + log_scores
        log_floor = self._log_floor(log_priorities.logsumexp((1, 2)), state.ended)
        choice = choose_children(log_priorities, log_floor - (math.inf if is_last else 0), self._uniforms(state))
        parents = rows.gather(1, choice.parents)
        tokens = chosen_tokens(candidates, choice, parents[choice.filled])
        index = (parents[choice.filled].to(tokens.device, non_blocking=True), tokens)
        found = [table[index] for table in (tables.log_myopic, tables.log_proposal, prediction.log_p)]
        values = torch.zeros(4, *running.shape, dtype=torch.float64)
        values[:, choice.filled] = torch.stack([tokens.float(), *found]).cpu().double()
        new_tokens, log_myopic, log_proposal, log_probs = values

        inherited = live.take(choice.parents)
        log_kept = log_chances(log_parents.gather(1, choice.parents) + log_proposal, choice.log_threshold)
        log_weights = (inherited.log_weights + log_myopic - log_kept).masked_fill(~choice.filled, -math.inf)
        twists = TWIST_DECAY * (state.twists.gather(1, choice.parents) + log_proposal - log_myopic)
        state = state._replace(
            live=inherited.extend(new_tokens.long(), log_weights, log_probs),
            rows_run=state.rows_run + running.sum(1),
            twists=twists if self.steered else state.twists,
            plain_steps=state.plain_steps[torch.arange(len(rows))[:, None], choice.parents],
        )
        if is_last or self.should_stop is not None:
            state = self._end_by_rule(state, choice.parents, is_last)
        if self.on_final is not None:
            state = self._stream(state, self.on_final)
        going = state.live.filled
        return state, Extension(parents[going], state.live.tokens[..., -1][going])

    def _uniforms(self, state: Particles) -> Tensor:
        return torch.rand(len(state.prompts), dtype=torch.float64, generator=self.generator)

    @property
    def _stops_at_once(self) -> bool:
        return self.length_costs is None and not self.run_on

    def _log_floor(self, log_live: Tensor, ended: Pool) -> Tensor:
        return torch.logaddexp(log_live, ended.log_total) + math.log(FLOOR / self.branches)

    def _tables(self, live: Pool, prediction: Prediction, is_last: bool) -> _Tables:
        log_myopic, log_normalizers = temper(prediction.log_p, prediction.temperatures)
        log_proposal = prediction.log_q if self.steered else log_myopic
        log_allowed = torch.zeros_like(log_normalizers)
        if self.process is not None:
            log_proposal = self.process(live, log_proposal).float().log_softmax(-1)
            forbidden = ~(log_proposal > _FORBIDDEN)  # this covers a row with no token left, which is all NaN
            log_myopic = log_myopic.masked_fill(forbidden, -math.inf)
            log_allowed = log_myopic.logsumexp(-1)
            log_proposal = (log_proposal + log_allowed[:, None]).masked_fill_(forbidden, -math.inf)
        # With nothing left to look ahead to, the weights are the best priorities.
        return _Tables(log_myopic, log_myopic if is_last else log_proposal, log_normalizers, log_allowed)

    def _reweight(self, state: Particles, log_s: Tensor, log_allowed: Tensor) -> Particles:
        """Multiply each live weight by S and by the length cost, so that a child's weight is that times m(token)."""
        live = state.live
        if log_s.isnan().any():
            raise FloatingPointError("The model's predictions are not finite. Check its weights, and avoid float16.")
        log_s = log_s.masked_fill(~live.filled, 0)
        plain_steps = state.plain_steps
        if self.neutral_repeats:
            ids = torch.cat([state.prompts[:, None].expand(-1, self.branches, -1), live.tokens], 2)
            repeated = ends_in_repeat(ids, self.neutral_repeats)
            usual = (
                plain_steps[..., 0] / plain_steps[..., 1] if self.length_costs is None else self.length_costs[:, None]
            )
            plain_steps = plain_steps + torch.stack([log_s, torch.ones_like(log_s)], 2) * ~repeated[..., None]
            log_s = torch.where(repeated, torch.fmin(log_s, usual), log_s)  # with no plain step yet, `usual` is NaN
        log_weights = live.log_weights + log_s
        costs = self.length_costs
        log_normalizer = state.log_normalizer
        if costs is None:  # the cost that hands on the alive mass whole
            costs = ((log_weights + log_allowed).logsumexp(1) - state.log_alive).nan_to_num(0, 0, 0)
            log_normalizer = log_normalizer + costs
        live = live._replace(log_weights=log_weights - costs[:, None])
        return state._replace(live=live, plain_steps=plain_steps, log_normalizer=log_normalizer)

    def _end_by_token(
        self, state: Particles, ends: list[int], log_myopic: Tensor, log_probs: Tensor, log_allowed: Tensor
    ) -> Particles:
        """Retire each live particle's children that are end tokens. The tensors are (pools, slots, ends or 1)."""
        live = state.live
        parents = live.take(torch.arange(self.branches).repeat_interleave(len(ends)).expand(len(log_probs), -1))
        tokens = torch.tensor(ends).repeat(len(log_probs), self.branches)
        finished = parents.extend(tokens, parents.log_weights + log_myopic.flatten(1), log_probs.flatten(1))
        return self._retire(state, finished, (live.log_weights + log_allowed[..., 0]).logsumexp(1))

    def _end_by_rule(self, state: Particles, parents: Tensor, is_last: bool) -> Particles:
        """Retire the chosen children that reached the length limit or met a stopping criterion."""
        live = state.live
        stopped = live.filled if is_last or self.should_stop is None else self.should_stop(live, parents) & live.filled
        if not stopped.any():
            return state
        return self._retire(state._replace(live=live.only(~stopped)), live.only(stopped), live.log_total)

    def _retire(self, state: Particles, finished: Pool, log_whole: Tensor) -> Particles:
        """Take in outputs that have just ended. `log_whole` is their weight together with that of all that go on."""
        share = (finished.log_total - log_whole).exp().nan_to_num(0).clamp(max=1)
        state = state._replace(log_alive=state.log_alive + torch.log1p(-share))
        if self._stops_at_once:
            stops = (self._uniforms(state) < share)[:, None]
            state = state._replace(live=state.live.only(~stops))
            finished = finished.only(stops)
            if not stops.any():
                return state
        else:
            state = state._replace(live=state.live.only(share[:, None] < 1))
        streams = self.on_final is not None and not self._stops_at_once  # light outputs would hold up agreement
        log_floor = self._log_floor(log_whole, state.ended) if streams else None
        return state._replace(ended=state.ended.join(finished).thinned(self.branches, self._uniforms(state), log_floor))

    def _stream(self, state: Particles, on_final: Callable[[Tensor], None]) -> Particles:
        everything = state.live.join(state.ended)
        if not everything.filled.any(1).all():
            return state
        due = state.live.tokens.shape[2] - MAX_DELAY
        if everything.agreed_steps().min() < due:
            everything = everything._replace(log_weights=everything.committed(due, self._uniforms(state)))
            live, ended = everything.log_weights.split(self.branches, 1)
            state = state._replace(
                live=state.live._replace(log_weights=live),
                ended=state.ended._replace(log_weights=ended),
                log_alive=state.log_alive if self._stops_at_once else live.logsumexp(1),
            )
        if state.live.filled.any():
            likeliest = everything.take(everything.log_weights.argmax(1, keepdim=True))
            on_final(likeliest.tokens[:, 0, : everything.agreed_steps().min()])
        return state

    def result(self, state: Particles) -> tuple[Pool, Pool, Tensor]:
        """The ended outputs with normalised weights, one of them drawn by weight, and the log normaliser."""
        ended = state.ended
        if not ended.filled.any(1).all():
            raise ValueError("All particles were left with no token to draw. Loosen the options that forbid tokens.")
        log_normalizer = state.log_normalizer if self.length_costs is None else ended.log_total
        tokens = ended.tokens.masked_fill(~ended.filled[..., None], NO_TOKEN)
        longest = int((tokens != NO_TOKEN).sum(2).max())
        pool = Pool(tokens[..., :longest], ended.log_weights.log_softmax(1), ended.log_probs)
        return pool, pool.draw(self._uniforms(state)), log_normalizer
