"""Split attention over a tree of tokens into a few calls of `scaled_dot_product_attention`.

Each token must see exactly its ancestors and itself. The tokens to run come as stretches, which have no fork inside.

- A stretch that is at least half of its sequence, such as a prompt, runs as causal attention with no mask.
- A long stretch after a longer prefix runs as causal attention with an offset.
- Other stretches, such as the single tokens of a decoding step, attend under a mask. Those with much in common, such
  as the particles of one prompt, form a group that reads their shared keys once. No group reads another's keys.

Sequences or groups of similar size are padded into one batch. Costs are counted in units of one query attending to
one key.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .frozen_linear import autocast_dtype
from .network import Network, traits_of
from .placement import to_device

_Batched = TypeVar("_Batched")
_Index = slice | Tensor

_COPY_COST = 12  # This is the cost of copying one key and its value,
_READ_COST = 6  # and this is the least that reading them in place costs.
_CPU_CALL_COST = 1000
_GPU_CALL_COST = 200_000
_CPU_BATCH_SLOTS = 1 << 13  # A batch copies at most this many keys, unless one of its members needs more.
_GPU_BATCH_SLOTS = 1 << 18
_PADDING_SHARE = 1 / 8  # Padding may add this share to the cost of a batch.
_LONG_STRETCH = 64
_SHORT_SEQUENCE = 256
_OFFSET_QUERIES = 1024  # A long stretch attends in pieces of this size, so that each skips the keys after it.


def has_plain_attention(network: Network) -> bool:
    """Return whether the config rules out what a short trial misses: windows, and RoPE that depends on length."""
    config = network.config.get_text_config()
    has_window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    is_full = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "attention"}
    rope = str(getattr(config, "rope_parameters", ""))
    has_fixed_rope = "dynamic" not in rope and "longrope" not in rope
    return config._attn_implementation == "sdpa" and is_full and has_fixed_rope and not has_window


def takes_trees(network: Network) -> bool:
    """Return whether this network gives its own results when it is run on a tree of tokens."""
    return traits_of(network).trees and has_plain_attention(network)


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence that are to be run. A slot is the place of a token's keys and values."""

    tokens: Sequence[int]
    slots: np.ndarray  # of the whole sequence, from its first token to the last of `tokens`
    temperature: float


def padded_width(width: int) -> int:
    """Round a number of slots up, by at most 31 or an eighth, so that many decoding steps have the same shapes."""
    step = max(32, 1 << max(0, width.bit_length() - 4))
    return -(-width // step) * step


def _as_index(places: np.ndarray, device: torch.device) -> _Index:
    """Return a slice, which needs no copy, if the places are consecutive."""
    places = places.ravel()
    first = int(places[0])
    if places[-1] - first == len(places) - 1 and (np.diff(places) == 1).all():
        return slice(first, first + len(places))
    return to_device(torch.from_numpy(places), device)


def _take(table: Tensor, index: _Index) -> Tensor:
    return table[index] if isinstance(index, slice) else table.index_select(0, index.to(table.device))


def _additive(visible: Tensor, query: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(query.device, autocast_dtype(query.device) or query.dtype)


def _attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attend under an additive mask, or with none causally.

    On a CPU, the fused kernel's gradient for a short sequence in bf16 takes several times that of the plain formula.
    """
    count, length = query.shape[2], keys.shape[2]
    if not (query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16 and length <= _SHORT_SEQUENCE):
        return scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, scale=scale)
    mask = torch.full((count, length), -torch.inf).triu(1) if mask is None else mask
    scores = torch.add(mask, (query @ keys.mT).float(), alpha=scale or query.shape[-1] ** -0.5)
    return scores.softmax(-1).to(values.dtype) @ values


@dataclass
class _AttentionCall:
    """A batch of queries and the slots that they read. Both indices list the batch's rows one after another."""

    rows: int
    queries: _Index
    slots: _Index

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        query = _take(query, self.queries).unflatten(0, (self.rows, -1))
        keys, values = (
            _take(part, self.slots).unflatten(0, (self.rows, -1)).transpose(1, 2) for part in (keys, values)
        )
        return self._attend(query, keys, values, scale).flatten(0, 1)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are (rows, queries, key heads, group, width). Keys are (rows, heads, slots, -1)."""
        raise NotImplementedError


@dataclass
class _CausalCall(_AttentionCall):
    """Plain causal attention, or with `is_offset` the last tokens of one sequence, in reverse order."""

    is_offset: bool = False

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        _, count, _, group, _ = query.shape
        mask = None
        if self.is_offset:
            # Query i sees key j if i + j < length. So the mask is a view of one vector, and takes no memory on a CPU.
            length = keys.shape[2]
            mask = _additive(torch.arange(length + count - 1, device=query.device) < length, query).unfold(0, length, 1)
            mask = mask if query.is_cpu else mask.contiguous()
        # Key heads join the batch, so that a group of query heads shares its keys with no copy, in every kernel.
        keys, values = (part.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for part in (keys, values))
        query = query.permute(0, 2, 3, 1, 4).flatten(0, 1)
        result = _attention(query, keys, values, mask, scale)
        return result.unflatten(0, (self.rows, -1)).permute(0, 3, 1, 2, 4)


@dataclass
class _MaskedCall(_AttentionCall):
    visible: Tensor  # (rows, queries, slots)
    _masks: dict[tuple[object, ...], Tensor] = field(default_factory=dict)  # The layers share these.

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        _, count, _, group, _ = query.shape
        kind = (group, query.dtype, query.device)
        if kind not in self._masks:
            mask = _additive(self.visible, query)[:, None]
            self._masks[kind] = mask if count == 1 else mask.repeat_interleave(group, 2)
        # A group of query heads counts as more queries of one head, so that its keys are read once.
        query = query.transpose(1, 2).flatten(2, 3)
        result = _attention(query, keys, values, self._masks[kind], scale)
        return result.unflatten(2, (count, group)).transpose(1, 2)


class _Queries(NamedTuple):
    """A stretch, as `length` queries from the index `first` among all the tokens of a pass."""

    first: int
    length: int
    slots: np.ndarray


@dataclass
class _MaskGroup:
    """Stretches that attend to one list of slots. They are added in sorted order."""

    members: list[_Queries] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)  # how many slots each member shares with the one before it
    queries: int = 0
    width: int = 0  # the number of distinct slots

    def add(self, member: _Queries, shared: int) -> None:
        self.members.append(member)
        self.shared.append(shared)
        self.queries += member.length
        self.width += len(member.slots) - shared

    @property
    def cost(self) -> int:
        return _masked_cost(self.queries, self.width)

    def query_places(self) -> list[int]:
        return [place for first, length, _ in self.members for place in range(first, first + length)]

    def slots(self) -> np.ndarray:
        return np.concatenate([member.slots[known:] for member, known in zip(self.members, self.shared, strict=True)])

    def columns(self) -> Iterator[np.ndarray]:
        """Yield for each member the places of its slots in `slots()`."""
        columns = np.zeros(0, dtype=np.int64)
        end = 0
        for member, shared in zip(self.members, self.shared, strict=True):
            begin, end = end, end + len(member.slots) - shared
            columns = np.concatenate([columns[:shared], np.arange(begin, end)])
            yield columns

    def reveal(self, visible: np.ndarray, first_slot: int | None = None) -> None:
        """Fill in a mask, (queries, slots), whose columns are `slots()`, or else all slots from `first_slot` on."""
        if first_slot is None and self.queries == 1:
            visible[0, : self.width] = True
            return
        each = self.columns() if first_slot is None else (member.slots - first_slot for member in self.members)
        row = 0
        for (_, length, _), columns in zip(self.members, each, strict=True):
            visible[row][columns] = True
            if length > 1:
                visible[row + 1 : row + length] = visible[row]
                visible[row : row + length, columns[-length:]] = np.tri(length, dtype=bool)
            row += length


def _masked_cost(queries: int, width: int) -> int:
    return width * (queries + _COPY_COST)


def _causal_cost(queries: int, width: int) -> int:
    return width * (queries // 2 + _COPY_COST)


def _mask_groups(stretches: list[_Queries]) -> list[_MaskGroup]:
    """Group the stretches that cost less together than apart. Those that share no token are never grouped."""
    groups: list[_MaskGroup] = []
    last = np.zeros(0, dtype=np.int64)
    for member in sorted(stretches, key=lambda member: member.slots.tobytes()):
        length = len(member.slots)
        shared = int(np.count_nonzero(last[:length] == member.slots[: len(last)]))
        last = member.slots
        if shared:
            group = groups[-1]
            together = _masked_cost(group.queries + member.length, group.width + length - shared)
            if together < group.cost + _masked_cost(member.length, length):
                group.add(member, shared)
                continue
        groups.append(_MaskGroup())
        groups[-1].add(member, 0)
    return groups


class AttentionPlan:
    """The attention of one pass of a network, which every layer calls with its own queries, keys and values.

    Args:
        stretches: The tokens of the pass, in the order in which the network has them.
        device: Where the indices and masks go. It also decides what one more call costs.
        capacity: The number of slots in a KV cache, which is a `padded_width`. Masks are then padded to such widths.
            None means that the only keys are those of this pass.
    """

    def __init__(self, stretches: Sequence[Stretch], device: torch.device, capacity: int | None = None) -> None:
        self._device = device
        self._capacity = capacity
        self._calls: list[_AttentionCall] = []
        count = sum(len(stretch.tokens) for stretch in stretches)
        self._results = 0  # the number of rows that the calls return, padding included
        self._places = np.empty(count, dtype=np.int64)  # each token's row among those
        self._call_cost = _CPU_CALL_COST if device.type == "cpu" else _GPU_CALL_COST
        if torch.is_grad_enabled():  # Each call's gradient is as large as all the keys.
            self._call_cost += count * _COPY_COST

        causal = []
        masked = []
        first = 0
        for tokens, slots, _ in stretches:
            own = _Queries(first, len(tokens), slots)
            first += own.length
            if own.length > 1 and 2 * own.length >= len(slots):
                causal.append(own)
            elif own.length >= _LONG_STRETCH and own.length * len(slots) >= 4 * self._call_cost:
                self._add_offset(own)
            else:
                masked.append(own)
        for batch in self._batches(causal, lambda own: (len(own.slots), len(own.slots)), _causal_cost):
            self._add_causal(batch)
        groups = _mask_groups(masked)
        copied = [group for group in groups if not self._add_in_place(group, is_alone=len(groups) == 1)]
        for part in self._batches(copied, lambda group: (group.queries, self._padded(group.width)), _masked_cost):
            self._add_masked(part)
        self._order = _as_index(self._places, device)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are (tokens, heads, width). `keys` and `values` are (slots, key heads, width)."""
        grouped = query.unflatten(1, (keys.shape[1], -1))
        parts = [call(grouped, keys, values, scale) for call in self._calls]
        return _take(parts[0] if len(parts) == 1 else torch.cat(parts), self._order).flatten(1, 2)

    def _padded(self, width: int) -> int:
        return width if self._capacity is None else padded_width(width)

    def _batches(
        self, items: list[_Batched], shape_of: Callable[[_Batched], tuple[int, int]], cost: Callable[[int, int], int]
    ) -> list[list[_Batched]]:
        """Batch items of similar shape, (queries, slots), so that padding costs little more than a call would."""
        most_slots = _CPU_BATCH_SLOTS if self._device.type == "cpu" else _GPU_BATCH_SLOTS
        batches: list[list[_Batched]] = []
        most_queries = widest = needed = 0
        for item in sorted(items, key=shape_of, reverse=True):
            queries, width = shape_of(item)
            widest = max(widest, width)
            needed += cost(queries, width)
            rows = len(batches[-1]) + 1 if batches else 0
            is_cheap = rows * cost(most_queries, widest) <= needed * (1 + _PADDING_SHARE) + self._call_cost
            if not (batches and is_cheap and rows * widest <= most_slots):
                batches.append([])
                most_queries, widest, needed = queries, width, cost(queries, width)
            batches[-1].append(item)
        return batches

    def _add_causal(self, batch: list[_Queries]) -> None:
        """Run whole sequences, padded on the right. Cached tokens and padding get queries that are then dropped."""
        width = len(batch[0].slots)
        queries, slots = np.empty((2, len(batch), width), dtype=np.int64)
        for row, (first, length, own) in enumerate(batch):
            known = len(own) - length
            queries[row] = first + np.arange(-known, width - known).clip(0, length - 1)
            slots[row] = own[-1]
            slots[row, : len(own)] = own
            self._places[first : first + length] = self._results + np.arange(known, len(own))
            self._results += width
        self._calls.append(_CausalCall(len(batch), _as_index(queries, self._device), _as_index(slots, self._device)))

    def _add_offset(self, own: _Queries) -> None:
        for begin in range(0, own.length, _OFFSET_QUERIES):
            end = min(own.length, begin + _OFFSET_QUERIES)
            queries = own.first + np.arange(end - 1, begin - 1, -1)
            slots = _as_index(own.slots[: len(own.slots) - own.length + end], self._device)
            self._calls.append(_CausalCall(1, _as_index(queries, self._device), slots, is_offset=True))
            self._places[queries] = self._results + np.arange(len(queries))
            self._results += len(queries)

    def _add_in_place(self, group: _MaskGroup, is_alone: bool) -> bool:
        """Let a group read the range that its slots lie in, if that is cheaper than a copy. Return whether it does."""
        budget = _masked_cost(group.queries, self._padded(group.width)) - (0 if is_alone else self._call_cost)
        slot_cost = max(group.queries, _READ_COST)
        if self._padded(group.width) * slot_cost >= budget:
            return False
        slots = group.slots()
        first = int(slots.min())
        width = self._padded(int(slots.max()) + 1 - first)
        if width * slot_cost >= budget:
            return False
        first = first if self._capacity is None else min(first, self._capacity - width)
        visible = np.zeros((1, group.queries, width), dtype=bool)
        group.reveal(visible[0], first)
        self._add_groups([group], slice(first, first + width), visible)
        return True

    def _add_masked(self, groups: list[_MaskGroup]) -> None:
        width = self._padded(max(group.width for group in groups))
        slots = np.empty((len(groups), width), dtype=np.int64)
        visible = np.zeros((len(groups), groups[0].queries, width), dtype=bool)
        for row, group in enumerate(groups):
            slots[row] = group.members[0].slots[0]
            slots[row, : group.width] = group.slots()
            group.reveal(visible[row])
        visible[:, :, 0] = True  # All of a group have one first token. Padding must see something, or it gives NaN.
        self._add_groups(groups, _as_index(slots, self._device), visible)

    def _add_groups(self, groups: list[_MaskGroup], slots: _Index, visible: np.ndarray) -> None:
        count = visible.shape[1]
        queries = []
        for group in groups:
            own = group.query_places()
            queries += own + own[:1] * (count - len(own))
            self._places[own] = range(self._results, self._results + len(own))
            self._results += count
        mask = to_device(torch.from_numpy(visible), self._device)
        self._calls.append(_MaskedCall(len(groups), _as_index(np.array(queries), self._device), slots, mask))
