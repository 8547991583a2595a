"""The logits processors and penalties that `SamplingParams` and a model's generation config ask for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..backends.base import Backend
from ..hf.logits_processors import LHTSLogitsProcessor
from ..model.placement import to_device
from ..sampling.params import ResolvedParams
from ..sampling.pools import OutputKey, Pool
from ..sampling.rules import Process


def _forbidding(tokens: list[int]) -> Process:
    ids = torch.tensor(tokens)
    return lambda live, scores: scores.index_fill(1, to_device(ids, scores.device), -torch.inf)


def _dividing(temperatures: Sequence[float]) -> Process:
    """Apply each prompt's ordinary temperature to its running rows."""
    if len(set(temperatures)) == 1:
        return _from_transformers(LHTSLogitsProcessor(temperatures[0]))
    by_pool = torch.tensor(temperatures)[:, None]
    return lambda live, scores: scores / to_device(by_pool[live.filled.nonzero()[:, 0]], scores.device)


def _from_transformers(processor: Callable[..., Tensor]) -> Process:
    """Adapt one of transformers' processors that does not read the token ids."""
    return lambda live, scores: processor(None, scores)


def processors_for(
    params: ResolvedParams, backend: Backend, grammar: Process | None = None, temperatures: Sequence[float] = ()
) -> Process | None:
    """Chain the processors of a batch in the order of transformers' `generate`, or return None if there are none.

    `temperatures` holds each prompt's own ordinary temperature, in place of that of `params`.
    """
    temperatures = temperatures or [params.temperature]
    steps: list[Process] = [] if grammar is None else [grammar]
    if suppressed := [t for t in backend.defaults.get("suppress_tokens") or () if t < backend.vocabulary_size]:
        steps.append(_forbidding(suppressed))
    # A sampler that draws nothing has no use for a temperature, and particles apply it themselves.
    if set(temperatures) != {1} and not (params.kind.is_deterministic or params.kind.has_particles):
        steps.append(_dividing(temperatures))
    if params.top_k:
        steps.append(_from_transformers(TopKLogitsWarper(params.top_k)))
    if params.top_p < 1:
        steps.append(_from_transformers(TopPLogitsWarper(params.top_p)))
    if params.min_p:
        steps.append(_from_transformers(MinPLogitsWarper(params.min_p)))

    def process(live: Pool, scores: Tensor) -> Tensor:
        for step in steps:
            scores = step(live, scores)
        return scores

    return process if steps else None


def has_penalties(params: ResolvedParams) -> bool:
    given = (params.frequency_penalty, params.presence_penalty, params.repetition_penalty != 1, params.logit_bias)
    return any(given)


class Penalties:
    """Applies the penalties and `logit_bias` to the running rows' log-probabilities. It serves as `Rules.penalize`.

    As in OpenAI's API, a token loses `frequency_penalty` for each time that the reply has it, and `presence_penalty`
    once. `repetition_penalty` multiplies the log-probability of every token of the prompt and the reply, as it does in
    transformers' beam search, because other engines than torch do not give the logits.
    """

    def __init__(self, params: ResolvedParams, prompts: Sequence[list[int]]) -> None:
        self._params = params
        self._in_prompts = torch.tensor([(row, token) for row, prompt in enumerate(prompts) for token in set(prompt)])
        self._rows: dict[OutputKey, int] = {}  # the row of each live output in the two tables below
        self._counts = torch.zeros(0)  # (rows, vocabulary): how often the reply has each token
        self._is_seen = torch.zeros(0)  # (rows, vocabulary): whether the prompt or the reply has it
        self._bias = torch.zeros(0)  # (vocabulary,)
        self._step = -1

    def __call__(self, live: Pool, log_probs: Tensor) -> Tensor:
        if live.tokens.shape[2] != self._step:  # steered particles call this twice in a step
            self._step = live.tokens.shape[2]
            if self._step == 0:
                self._begin(log_probs)
            else:
                self._follow(live)
            self._rows = {key: row for row, key in enumerate(live.output_keys())}
        params = self._params
        if params.repetition_penalty != 1:
            log_probs = torch.where(self._is_seen, log_probs * params.repetition_penalty, log_probs)
        log_probs = log_probs - params.frequency_penalty * self._counts - params.presence_penalty * (self._counts > 0)
        return (log_probs + self._bias).log_softmax(-1)

    def _begin(self, log_probs: Tensor) -> None:
        is_seen = torch.zeros(log_probs.shape, dtype=torch.bool)
        is_seen[self._in_prompts.unbind(1)] = True
        bias = torch.zeros(log_probs.shape[1], dtype=log_probs.dtype)
        for token, value in dict(self._params.logit_bias).items():
            bias[token] = value
        self._is_seen = to_device(is_seen, log_probs.device)
        self._bias = to_device(bias, log_probs.device)
        self._counts = torch.zeros_like(log_probs)

    def _follow(self, live: Pool) -> None:
        steps = torch.tensor([(self._rows[link.parent], link.token) for link in live.links()])
        parents, tokens = to_device(steps, self._counts.device).split(1, 1)
        self._counts = self._counts[parents[:, 0]].scatter_(1, tokens, 1 + self._counts[parents, tokens])
        self._is_seen = self._is_seen[parents[:, 0]].scatter_(1, tokens, True)
