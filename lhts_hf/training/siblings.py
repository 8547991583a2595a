"""Sampling for `sample_source="siblings"`, which runs the few likely tokens of each step before it draws one.

The candidates are leaves of the batch's token tree, so each costs one more token of p. They share their myopic
probability in proportion to m * exp(U), where U estimates the log of a token's lookahead. Every other token keeps its
myopic probability, and is run only if it is drawn. The trained model is never run here.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..backends.torch.predictor import decode
from ..backends.torch.traces import Completions
from ..core.estimators import SiblingEstimator, Siblings
from ..model.network import OutputHead
from ..model.policy import Policy
from ..model.prefix import Prompts
from ..sampling.loop import NO_EXTENSION, Extension, Prediction
from ..sampling.pools import Pool
from ..sampling.repeats import ends_in_repeat
from ..sampling.rules import Rules
from ..sampling.vocabulary import draw, pick, temper

_CANDIDATES = 5
_LEAST_PROBABILITY = 0.02  # A candidate needs this much myopic probability, unless it is the likeliest token.


@dataclass
class _WithMiddleState(Policy):
    """Is p, with its state from two thirds of the way up beside each last hidden state.

    The last state is specialised for the next token, and an earlier one says more about those after it.
    """

    plain: Policy = field(kw_only=True)

    def body(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        output = self.plain.body(*args, **kwargs, output_hidden_states=True)
        last = output["last_hidden_state"]
        layers = [state for state in output.get("hidden_states", ()) if state.shape == last.shape] or [last]
        middle = rms_norm(layers[2 * len(layers) // 3].to(last), last.shape[-1:])
        output["last_hidden_state"] = torch.cat([last, middle], -1)
        return output

    @cached_property
    def head(self) -> OutputHead:
        return _HeadOfFirstHalf(**vars(self.plain.head))


def with_middle_state(p: Policy) -> Policy:
    """Return p with the hidden states that the value estimate W reads."""
    return _WithMiddleState(p.network, _products=p._products, plain=p)


class _HeadOfFirstHalf(OutputHead):
    def __call__(self, hidden: Tensor) -> Tensor:
        return super().__call__(hidden.chunk(2, -1)[0].contiguous())


class _Fork(NamedTuple):
    """One step of the replies that are still running. Each tensor has a row for each, and all but one are on the CPU.

    Attributes:
        replies: Which replies these are.
        states: The last and the middle state of p that predicted this step, on p's device.
        log_normalizers: log S at this step.
        future: The value estimate W for this step's prefix.
        tokens: The candidates, and in the last slot a token that was drawn from outside them.
        log_myopic: Their log-probabilities under myopic temperature, and -inf for an empty slot.
        log_probs: Their log-probabilities under p.
        fractions: The random number that is left for choosing among the candidates.
    """

    replies: Tensor
    states: Tensor
    log_normalizers: Tensor
    future: Tensor
    tokens: Tensor
    log_myopic: Tensor
    log_probs: Tensor
    fractions: Tensor


class _Leaves(NamedTuple):
    """The state of `SiblingReplies`.

    Attributes:
        live: One pool for each reply, with the last fork's children that have not ended. The model runs those.
        forks: Every step so far.
        lookaheads: For each step that is decided, the U of its slots.
        drawn: For each step that is decided, the slot that was drawn.
    """

    live: Pool
    forks: list[_Fork]
    lookaheads: list[Tensor]
    drawn: list[Tensor]


def _choose_slots(fork: _Fork, lookaheads: Tensor) -> Tensor:
    """Draw a candidate in proportion to m * exp(U), unless a token outside the candidates was drawn already."""
    among_candidates = draw((fork.log_myopic + lookaheads)[:, :-1].softmax(1), fork.fractions)
    return torch.where(fork.log_myopic[:, -1].isinf(), among_candidates, fork.tokens.shape[1] - 1)


@dataclass
class SiblingReplies:
    """A decoding method that writes one reply for each of `prompts`.

    Attributes:
        prompts: The prompts, on the CPU.
        rules: When a reply ends, and each reply's length cost.
        uniforms: One random number for each step of each reply.
        estimator: The source of the value estimate W.
        neutral_repeats: The size of n-gram after whose repeat a step earns no bonus.
    """

    prompts: Prompts
    rules: Rules
    uniforms: Tensor
    estimator: SiblingEstimator
    neutral_repeats: int
    branches: int = _CANDIDATES + 1

    def init(self, prompts: Prompts) -> _Leaves:
        return _Leaves(Pool.root(len(prompts.input_ids), 1), [], [], [])

    def step(self, state: _Leaves, prediction: Prediction) -> tuple[_Leaves, Extension]:
        """Decide the last fork from its children's predictions, and open a new fork at each child that was drawn."""
        live = state.live
        index = len(state.forks)
        owners = live.filled.nonzero()[:, 0]
        log_myopic, log_s = temper(prediction.log_p, prediction.temperatures)
        log_s = log_s.float().cpu()
        temperatures = self.prompts.temperatures[owners]
        future = self.estimator.predict_future(prediction.hidden, log_s, temperatures, torch.full_like(owners, index))

        slots = torch.zeros(len(live.tokens), 1, dtype=torch.long)
        if state.forks:
            lookaheads = torch.zeros(live.filled.shape)  # A child that ends the reply has nothing ahead of it.
            if self.estimator.horizon > 1:
                lookaheads[live.filled] = self._rewards(live, owners, log_s) + future
            replies = state.forks[-1].replies
            state = self._decide(state, lookaheads[replies])
            slots[replies, 0] = state.drawn[-1]
        replies = live.take(slots).filled[:, 0].nonzero()[:, 0]
        if not len(replies):
            return state, NO_EXTENSION

        parents = live.rows.gather(1, slots)
        rows = parents[replies, 0]
        placed = rows.to(log_myopic.device)
        tokens, own_log_myopic, fractions = self._children(log_myopic[placed], self.uniforms[replies, index])
        log_probs = prediction.log_p[placed[:, None], tokens.to(placed.device)].float().cpu()
        states = prediction.hidden[rows.to(prediction.hidden.device)]
        fork = _Fork(replies, states, log_s[rows], future[rows], tokens, own_log_myopic, log_probs, fractions)

        slots = slots.expand(-1, tokens.shape[1])
        all_tokens = torch.zeros(slots.shape, dtype=torch.long).index_copy(0, replies, tokens)
        log_weights = torch.full(slots.shape, -math.inf).index_copy(0, replies, own_log_myopic).double()
        children = live.take(slots).extend(all_tokens, log_weights, torch.zeros_like(log_weights))
        children = children.only(~self.rules.ends(children, slots))
        state = state._replace(live=children, forks=[*state.forks, fork])
        if not children.filled.any():
            return self._decide(state, torch.zeros(tokens.shape)), NO_EXTENSION
        return state, Extension(parents.expand_as(slots)[children.filled], all_tokens[children.filled])

    @staticmethod
    def _decide(state: _Leaves, lookaheads: Tensor) -> _Leaves:
        drawn = _choose_slots(state.forks[-1], lookaheads)
        return state._replace(lookaheads=[*state.lookaheads, lookaheads], drawn=[*state.drawn, drawn])

    def _rewards(self, live: Pool, owners: Tensor, log_s: Tensor) -> Tensor:
        """Return log S - mu for each running child, which is at most 0 if the child completes a repeated n-gram."""
        assert self.rules.length_costs is not None
        rewards = log_s - self.rules.length_costs[owners].float()
        prompts = self.prompts.input_ids.masked_fill(self.prompts.attention_mask == 0, -1)
        is_repeat = ends_in_repeat(torch.cat([prompts[owners], live.tokens[live.filled]], 1), self.neutral_repeats)
        return torch.where(is_repeat, rewards.clamp(max=0), rewards)

    @staticmethod
    def _children(log_myopic: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `tokens`, `log_myopic` and `fractions` of a fork.

        The candidates keep their total probability whatever their lookaheads, so it is known now whether another token
        is drawn. That token can then be run in the same pass as they are.
        """
        uniforms = uniforms.to(log_myopic.device)
        probabilities = log_myopic.float().exp()
        likeliest, tokens = probabilities.topk(min(_CANDIDATES, probabilities.shape[1]))
        is_candidate = likeliest >= _LEAST_PROBABILITY
        is_candidate[:, 0] = True
        inside = (likeliest * is_candidate).sum(1)
        outside = probabilities.scatter_(1, tokens, likeliest * ~is_candidate)
        share = inside / (inside + outside.sum(1))
        other = draw(outside, ((uniforms - share) / (1 - share)).nan_to_num(0, 0, 0).clamp(min=0))
        tokens = torch.cat([tokens, other[:, None]], 1)
        is_filled = torch.cat([is_candidate, (uniforms >= share)[:, None]], 1)
        own = log_myopic.gather(1, tokens).float().masked_fill(~is_filled, -math.inf)
        return tokens.cpu(), own.cpu(), (uniforms / share).cpu()


def sample_siblings(p: Policy, method: SiblingReplies) -> tuple[Completions, Siblings]:
    """Run `method` on p. Return its replies, and what was compared at each of their tokens, reply by reply."""
    state = decode(method, method.prompts, with_middle_state(p))
    forks = _Fork(*map(torch.cat, zip(*state.forks, strict=True)))
    steps = torch.cat([torch.full_like(fork.replies, index) for index, fork in enumerate(state.forks)])
    lookaheads = torch.cat(state.lookaheads)
    drawn = torch.cat(state.drawn)

    log_myopic = forks.log_myopic[:, :-1]
    log_candidates = log_myopic.logsumexp(1, keepdim=True) + (log_myopic + lookaheads[:, :-1]).log_softmax(1)
    log_proposal = torch.cat([log_candidates, forks.log_myopic[:, -1:]], 1)

    def table(values: Tensor) -> Tensor:
        """Lay out one value for each drawn token as (replies, steps, ...), on p's device."""
        result = values.new_zeros(len(method.uniforms), len(state.forks), *values.shape[1:])
        result[forks.replies.to(values.device), steps.to(values.device)] = values
        return result.to(forks.states.device)

    completions = Completions(
        live=table(torch.ones_like(drawn, dtype=torch.bool)),
        tokens=table(pick(forks.tokens, drawn)),
        forks=table(forks.replies),
        hidden=table(forks.states.chunk(2, 1)[0]),
        log_probs=table(pick(forks.log_probs, drawn)),
        log_normalizers=table(forks.log_normalizers),
        log_proposal=table(pick(log_proposal, drawn)),
        divergences=table(torch.zeros(len(drawn))),
    )
    order = forks.replies.argsort(stable=True)
    compared = (forks.tokens, forks.log_myopic, lookaheads, drawn, forks.future, forks.states)
    return completions, Siblings(*(part[order.to(part.device)] for part in compared))
