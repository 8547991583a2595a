"""Beam search as a method for `decode`. It follows transformers' defaults, since that is what people would run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..lm.decode_loop import Extension, Prediction
from ..lm.decode_pools import Pool
from ..lm.decode_vocabulary import is_end
from ..lm.model_prefix import Prompts
from .stopping import StopRule, stopped_slots


class Beams(NamedTuple):
    live: Pool  # best first, weighted by log p
    ended: Pool  # best first, weighted by log p for each token
    rows_run: Tensor  # (prompts,): the predictions made so far


def _best(pool: Pool, count: int) -> Pool:
    return pool.take(pool.log_weights.topk(count).indices)


@dataclass
class BeamSearch:
    """As `generate(num_beams=branches, length_penalty=1.0, early_stopping=False)`. Ended prompts cost nothing."""

    branches: int
    max_new_tokens: int
    end_token_ids: Sequence[int]
    stop: StopRule | None = None

    def init(self, prompts: Prompts) -> Beams:
        count = len(prompts.input_ids)
        live = Pool.empty(count, self.branches)
        live.log_weights[:, 0] = 0
        return Beams(live, Pool.empty(count, self.branches), torch.zeros(count, dtype=torch.long))

    def step(self, state: Beams, prediction: Prediction) -> tuple[Beams, Extension]:
        running = state.live.filled
        rows = running.flatten().cumsum(0).view_as(running) - 1  # each filled slot's running row
        wanted = max(2, 1 + len(self.end_token_ids)) * self.branches  # enough to fill the beam if the best all end
        top = prediction.log_p.topk(min(wanted, prediction.log_p.shape[1]))
        log_probs = top.values.cpu().double()[rows]
        if log_probs.isnan().any():
            raise FloatingPointError("The model's predictions are not finite. Check its weights, and avoid float16.")
        totals = (state.live.log_weights[..., None] + log_probs).flatten(1)
        totals, places = totals.topk(min(wanted, totals.shape[1]))
        parents = places // log_probs.shape[2]
        tokens = top.indices.cpu()[rows].flatten(1).gather(1, places)
        children = state.live.take(parents).extend(tokens, totals, log_probs.flatten(1).gather(1, places))

        length = children.tokens.shape[2]
        ends = is_end(tokens, self.end_token_ids) | (length >= self.max_new_tokens)
        if self.stop is not None:
            ends |= stopped_slots(self.stop, children, parents)
        in_beam = torch.arange(tokens.shape[1]) < self.branches
        finished = children._replace(log_weights=totals / length).only(ends & in_beam)
        ended = _best(state.ended.join(finished), self.branches)

        kept = totals.masked_fill(ends, -math.inf).topk(self.branches).indices
        live = children.only(~ends).take(kept)
        live = live.only(live.log_weights[:, :1] / length > ended.log_weights[:, -1:])
        extension = Extension(rows.gather(1, parents.gather(1, kept))[live.filled], live.tokens[..., -1][live.filled])
        return Beams(live, ended, state.rows_run + running.sum(1)), extension
