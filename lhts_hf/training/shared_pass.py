"""A pass with gradients over sampled rows that spends little on padding, and runs their common opening once."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from ..lm.decode_caches import is_plain
from ..lm.decode_rows import WORTH_SHARING
from ..lm.model_network import traits_of
from ..lm.model_policy import Policy

_ROWS_AT_ONCE_ON_A_CPU = 8  # rows of like length. On a GPU, one large pass is faster.


def shared_hidden_states(policy: Policy, input_ids: Tensor, mask: Tensor, temperatures: Tensor) -> Tensor | None:
    """What `policy.hidden_states` gives at the unmasked tokens, or None if these rows have too little in common."""
    order = (mask == 0).long().argsort(dim=1, stable=True)  # moves all padding to the right, where it needs no mask
    ids = input_ids.gather(1, order)
    lengths = mask.sum(1)
    shared = int((ids == ids[0])[:, : int(lengths.min()) - 1].all(0).cumprod(0).sum())
    if shared < WORTH_SHARING or policy.network.is_activation_checkpointing:  # recomputation cannot use a cache
        return None
    if not traits_of(policy.network).caches:
        return None
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    settings, owners = temperatures.to(ids.device).unique(return_inverse=True)
    opening = policy.body(ids[: len(settings), :shared], positions[: len(settings), :shared], settings, use_cache=True)
    if not is_plain(opening.get("cache")):
        return None
    by_length = lengths.argsort(stable=True)
    parts = []
    for rows in by_length.split(_ROWS_AT_ONCE_ON_A_CPU if ids.is_cpu else len(ids)):
        own = owners[rows]
        rest = (rows, slice(shared, int(lengths[rows].max())))
        cache = DynamicCache([(layer.keys[own], layer.values[own]) for layer in opening["cache"].layers])
        hidden = policy.body(ids[rest], positions[rest], settings[own], cache=cache, use_cache=True)[
            "last_hidden_state"
        ]
        hidden = torch.cat([opening["last_hidden_state"][own], hidden], 1)
        parts.append(pad(hidden, (0, 0, 0, ids.shape[1] - hidden.shape[1])))
    return torch.cat(parts)[by_length.argsort()[:, None], order.argsort(dim=1)]
