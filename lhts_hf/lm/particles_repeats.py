"""Finding repeated n-grams, after which a step earns no bonus under `neutral_repeats`."""

import torch
from torch import Tensor


def ends_in_repeat(ids: Tensor, n: int) -> Tensor:
    """Whether each row's last n-gram occurred earlier in the row. Padding is -1. Never, for n = 0."""
    if not 0 < n < ids.shape[-1]:
        return torch.zeros(ids.shape[:-1], dtype=torch.bool, device=ids.device)
    grams = ids.unfold(-1, n, 1)
    last = grams[..., -1:, :]
    return ((grams[..., :-1, :] == last) & (last >= 0)).all(-1).any(-1)


def repeats_by_column(input_ids: Tensor, mask: Tensor, n: int) -> Tensor:
    """Whether each token completes an n-gram that occurred earlier in its row, (rows, length) on the CPU."""
    if n == 0:
        return torch.zeros(input_ids.shape, dtype=torch.bool)
    ids = input_ids.masked_fill(mask == 0, -1).cpu()
    return torch.stack([ends_in_repeat(ids[:, : column + 1], n) for column in range(ids.shape[1])], 1)
