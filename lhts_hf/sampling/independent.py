"""Ordinary sampling, a token at a time, of one reply or of several for a vote."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.placement import to_device
from ..model.prefix import Prompts
from .loop import Extension, Prediction
from .pools import NO_TOKEN, Pool
from .rules import NOT_FINITE, Rules, extension_of
from .vocabulary import draw, pick


class GrowingSamples(NamedTuple):
    live: Pool
    ended: Pool  # each sample keeps its slot, and all weigh the same
    rows_run: Tensor


@dataclass
class IndependentSamples:
    """Draws `branches` independent samples for each prompt. A seed's first sample is the same for any number.

    If it `is_greedy`, it takes the likeliest token, and draws no random numbers.
    """

    branches: int
    rules: Rules
    is_greedy: bool = False

    def init(self, prompts: Prompts) -> GrowingSamples:
        count = len(prompts.input_ids)
        return GrowingSamples(
            Pool.root(count, self.branches), Pool.empty(count, self.branches), torch.zeros(count).long()
        )

    def step(self, state: GrowingSamples, prediction: Prediction) -> tuple[GrowingSamples, Extension]:
        before = live = state.live
        parents = torch.arange(self.branches).expand_as(before.filled)
        scores = self.rules.scores(before, prediction.log_q)
        rows = torch.arange(len(scores), device=scores.device)
        if before.tokens.shape[2] == 0:  # all samples fork from the prompt's one row
            parents = torch.zeros_like(parents)
            live = before.take(parents)
            rows = rows[:, None].expand(-1, self.branches).flatten()
            scores = scores[rows]
        filled = live.filled

        if self.is_greedy:
            drawn = scores.argmax(-1)
            is_possible = pick(scores, drawn) > -math.inf
        else:
            probabilities = scores.softmax(-1)
            drawn = draw(probabilities, to_device(self.rules.uniforms(*parents.shape)[filled].float(), scores.device))
            is_possible = pick(probabilities, drawn) >= 0  # A row with no token left is all NaN.
        found = torch.stack([drawn.float(), prediction.log_p[rows, drawn], is_possible.float()]).cpu().double()
        if found[1].isnan().any():
            raise FloatingPointError(NOT_FINITE)
        if not found[2].all():
            raise ValueError("A reply was left with no token to draw. Loosen the options that forbid tokens.")

        tokens = torch.full_like(parents, NO_TOKEN).masked_scatter(filled, found[0].long())
        log_probs = torch.zeros_like(live.log_probs).masked_scatter(filled, found[1])
        live = live.extend(tokens, live.log_weights, log_probs)
        ends = self.rules.ends(live, parents)
        ended = live._replace(log_weights=state.ended.log_weights.masked_fill(ends, 0))
        live = live.only(~ends)
        return GrowingSamples(live, ended, state.rows_run + before.filled.sum(1)), extension_of(before, parents, live)
