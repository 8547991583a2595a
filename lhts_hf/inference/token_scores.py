"""The log-probability of each token of a reply, with the likeliest alternatives to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lm.decode_loop import Extension, Method, Prediction
from ..lm.decode_pools import NO_TOKEN, Pool
from ..lm.decode_vocabulary import pick
from ..lm.model_prefix import Prompts
from ..lm.sampling_rules import PoolState

Prefix = tuple[int, ...]  # the place of a prompt in its batch, and then the first tokens of a reply to it


class TokenScore(NamedTuple):
    """A token, as the model itself predicted it: before ordinary temperature, penalties and grammars."""

    token: int
    log_prob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, likeliest first


def token_scores(log_probs: Tensor, tokens: Sequence[int], top: int) -> list[TokenScore]:
    """The score of one token for each row of `log_probs`, (rows, vocabulary)."""
    own = pick(log_probs, torch.tensor(tokens, dtype=torch.long, device=log_probs.device)).tolist()
    best = log_probs.topk(min(top, log_probs.shape[1]))
    rows = zip(tokens, own, best.indices.tolist(), best.values.tolist(), strict=True)
    return [TokenScore(token, value, list(zip(ids, values, strict=True))) for token, value, ids, values in rows]


def prefixes_of(pool: Pool) -> list[Prefix]:
    """What each filled slot holds. For a live pool this is the order of the running rows."""
    rows = torch.cat([pool.filled.nonzero()[:, :1], pool.tokens[pool.filled]], 1).tolist()
    return [tuple(token for token in row if token != NO_TOKEN) for row in rows]


class ScoreKeeper:
    """A method that runs another, and keeps the tokens' scores for every live or ended output."""

    def __init__(self, method: Method[Any], top: int) -> None:
        self.branches = method.branches
        self._method = method
        self._top = top
        self._scores: dict[Prefix, list[TokenScore]] = {}

    def init(self, prompts: Prompts) -> PoolState:
        self._scores = {(pool,): [] for pool in range(len(prompts.input_ids))}
        return self._method.init(prompts)

    def step(self, state: PoolState, prediction: Prediction) -> tuple[PoolState, Extension]:
        rows = {prefix: row for row, prefix in enumerate(prefixes_of(state.live))}
        after, extension = self._method.step(state, prediction)
        held = prefixes_of(after.live.join(after.ended))
        new = [prefix for prefix in held if prefix not in self._scores]
        table = prediction.log_p[[rows[prefix[:-1]] for prefix in new]]
        scores = token_scores(table, [prefix[-1] for prefix in new], self._top)
        grown = {prefix: [*self._scores[prefix[:-1]], score] for prefix, score in zip(new, scores, strict=True)}
        self._scores = {prefix: grown.get(prefix) or self._scores[prefix] for prefix in held}
        return after, extension

    def scores_of(self, index: int, tokens: Sequence[int]) -> list[TokenScore]:
        """The scores of `tokens`, with which an output for prompt `index` begins."""
        wanted = (index, *tokens)
        return next(own[: len(tokens)] for prefix, own in self._scores.items() if prefix[: len(wanted)] == wanted)
