"""What `SamplingParams` and a model's generation config do to the scores of a step."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..lm.decode_pools import Pool
from ..lm.generate_processors import LHTSLogitsProcessor
from ..lm.sampling_params import SamplingParams
from .backend import Backend

Process = Callable[[Pool, Tensor], Tensor]  # from the live pool and its rows' scores, new scores. See `Rules`.


def _forbidding(tokens: list[int]) -> Process:
    return lambda live, scores: scores.index_fill(1, torch.tensor(tokens, device=scores.device), -torch.inf)


def _from_transformers(processor: Callable[..., Tensor]) -> Process:
    """One of transformers' processors that does not read the ids."""
    return lambda live, scores: processor(None, scores)


def processors_for(params: SamplingParams, backend: Backend) -> Process | None:
    """All steps as one, in the order of transformers' `generate`. None if there is nothing to do."""
    steps: list[Process] = []
    if suppressed := [t for t in backend.defaults.get("suppress_tokens") or () if t < backend.vocabulary_size]:
        steps.append(_forbidding(suppressed))
    is_search = params.kind.is_deterministic and params.kind.is_wide  # its temperature of 0 is not the scores'
    if params.temperature != 1 and not is_search:
        steps.append(_from_transformers(LHTSLogitsProcessor(params.temperature)))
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
