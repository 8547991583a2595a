"""Hold sequences as paths through one tree of tokens, so that a common prefix is run once and cached once.

That covers a system prompt or worked examples, a prompt with several replies, particles, and a chat's earlier turns.

The network is given every token as a batch row of length 1, with its position, and hands its queries, keys and values
to an `AttentionPlan`. So the linear layers see no padding, and each token has its own temperature.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ...model.attention import AttentionPlan, Stretch, padded_width
from ...model.frozen_linear import autocast_dtype
from ...model.placement import to_device
from ...model.policy import Policy

_ROOT = -1
# To bound its memory, a pass of the network takes at most this many tokens, or else one stretch.
_CPU_PASS = 512
_GPU_PASS = 8192


class Branch(NamedTuple):
    """A sequence in a `TokenTree`. Sequences at different temperatures share nothing."""

    slots: np.ndarray
    temperature: float

    @classmethod
    def empty(cls, temperature: float) -> "Branch":
        return cls(np.zeros(0, dtype=np.int64), temperature)


class TokenTree:
    """Gives each distinct prefix a slot in the KV cache, and lists the tokens that have not been run."""

    def __init__(self) -> None:
        self._pending: list[Stretch] = []  # Each comes after those that hold its ancestors.
        self._pending_slots: set[int] = set()
        self._slots: dict[tuple[int, int, float], int] = {}  # by the parent's slot, the token and the temperature
        self._keys: dict[int, tuple[int, int, float]] = {}
        self._free: list[int] = []  # highest first
        self._last_used = np.zeros(0, dtype=np.int64)  # the round in which each slot was on a path, or -1 if it is free
        self._depths = np.zeros(0, dtype=np.int64)  # each slot's position in its sequence
        self._round = 0

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def size(self) -> int:
        """Return one more than the highest slot that was ever given out."""
        return len(self._keys) + len(self._free)

    def extend(self, path: Branch, tokens: Sequence[int]) -> Branch:
        """Return `path` followed by `tokens`. The last token is run even if it is cached, to predict the next."""
        slot = int(path.slots[-1]) if len(path.slots) else _ROOT
        own = []
        held = len(self)
        for token in tokens:
            key = (slot, token, path.temperature)
            if key not in self._slots:
                self._slots[key] = self._free.pop() if self._free else self.size
                self._keys[self._slots[key]] = key
            slot = self._slots[key]
            own.append(slot)
        slots = np.concatenate([path.slots, np.array(own, dtype=np.int64)])
        if own and slot not in self._pending_slots:
            count = max(1, len(self) - held)
            self._pending.append(Stretch(tokens[-count:], slots, path.temperature))
            self._pending_slots.update(own[-count:])
        return Branch(slots, path.temperature)

    def take_pending(self) -> list[Stretch]:
        """Return the tokens that are still to be run, which from now on count as cached."""
        pending = self._pending
        self._pending = []
        self._pending_slots = set()
        return pending

    def keep(self, paths: Sequence[Branch], spare: int) -> None:
        """Free all slots but those of `paths` and `spare` others. Recent slots are preferred, and then early ones."""
        self._round += 1
        added = np.zeros(self.size - len(self._last_used), dtype=np.int64)
        self._last_used = np.concatenate([self._last_used, added])
        self._depths = np.concatenate([self._depths, added])
        for path in paths:
            self._last_used[path.slots] = self._round
        for tokens, slots, _ in self._pending:
            self._depths[slots[-len(tokens) :]] = range(len(slots) - len(tokens), len(slots))
        idle = np.flatnonzero((self._last_used >= 0) & (self._last_used < self._round))
        if len(idle) > spare:
            dropped = idle[np.lexsort((self._depths[idle], -self._last_used[idle]))[spare:]]
            self._last_used[dropped] = -1
            for slot in dropped.tolist():
                del self._slots[self._keys.pop(slot)]
            self._free = sorted([*self._free, *dropped.tolist()], reverse=True)


@cache
def _register() -> None:
    """Let a call replace transformers' "sdpa" attention by the keyword `lhts_attend`. Other calls are unchanged.

    `torch.compile` takes the rest of the network, and leaves that attention out. Its calls follow the shape of the
    tree, which would otherwise be compiled anew whenever that changed.
    """
    stock = AttentionInterface()["sdpa"]
    uncompiled = torch.compiler.disable(operator.call)

    def attention(*args: Any, lhts_attend: Callable[..., Tensor] | None = None, **kwargs: Any) -> Any:
        if lhts_attend is None:
            return stock(*args, **kwargs)
        layer, query, key, value = args[:4]
        return uncompiled(lhts_attend, layer, query, key, value, kwargs.get("scaling")), None

    AttentionInterface.register("sdpa", attention)


class SlotCache:
    """A KV cache for a tree of tokens. Each layer's keys and values are (slots, key heads, width)."""

    def __init__(self) -> None:
        self.capacity = 0
        self._layers: dict[nn.Module, list[Tensor]] = {}

    def reserve(self, slots: int) -> None:
        """Make room for this many slots, and for some more, so that the tensors seldom grow."""
        if slots > self.capacity:
            self.capacity = padded_width(slots + max(64, slots // 16))

    def update(self, layer: nn.Module, slots: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Write a layer's new keys and values into `slots`, and return those of all its slots."""
        stored = self._layers.get(layer) or self._layers.setdefault(layer, [keys[:0], values[:0]])
        for index, new in enumerate((keys, values)):
            if len(held := stored[index]) < self.capacity:
                stored[index] = new.new_zeros(self.capacity, *new.shape[1:])
                stored[index][: len(held)] = held
            stored[index].index_copy_(0, slots.to(new.device), new)
        return stored


def run_tokens(policy: Policy, stretches: Sequence[Stretch], kv_cache: SlotCache | None = None) -> Tensor:
    """Return the last hidden state after each token of `stretches`, (tokens, width). Gradients flow as usual.

    Args:
        policy: The model to run.
        stretches: The tokens. Their ancestors are among them, or in `kv_cache`.
        kv_cache: This keeps keys and values between calls. Without it, token i must have the slot i.
    """
    _register()
    plan = AttentionPlan(stretches, policy.device, None if kv_cache is None else kv_cache.capacity)
    lengths = [len(stretch.tokens) for stretch in stretches]
    table = np.empty((3, sum(lengths)), dtype=np.int64)
    table[0] = [token for stretch in stretches for token in stretch.tokens]
    table[1] = np.arange(table.shape[1]) + np.repeat([len(s.slots) for s in stretches] - np.cumsum(lengths), lengths)
    table[2] = np.concatenate([stretch.slots[-len(stretch.tokens) :] for stretch in stretches])
    ids, positions, slots = policy.place(torch.from_numpy(table))
    temperatures = np.array([stretch.temperature for stretch in stretches], dtype=np.float32).repeat(lengths)
    layers = set()
    lowered = autocast_dtype(policy.device)

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layers.add(layer)
        # Under autocast, attention would otherwise cast every copy that it takes of the keys.
        query, keys, values = (part[:, :, 0].to(lowered or part.dtype) for part in (query, key, value))
        if kv_cache is not None:
            keys, values = kv_cache.update(layer, slots, keys, values)
        return plan(query, keys, values, scale)[:, None].contiguous()  # Some families take a view of this.

    own = policy.place(torch.from_numpy(temperatures))
    # Given a ready mask, transformers builds none, and does not wait for the device to look for packed sequences.
    mask = ids.new_ones((len(ids), 1, 1, 1), dtype=torch.bool)
    output = policy.body(
        ids[:, None], positions[:, None], own, attention_mask=mask, use_cache=False, lhts_attend=attend
    )
    if not layers:
        raise ValueError('Another library has replaced the "sdpa" attention. Load with `attn_implementation="eager"`.')
    return output["last_hidden_state"][:, 0]


def tree_hidden_states(
    policy: Policy, sequences: Sequence[Sequence[int]], temperatures: Sequence[float]
) -> tuple[Tensor, list[Tensor]]:
    """Run every distinct prefix of `sequences` once, in one pass through which gradients flow.

    Returns:
        The last hidden state after each distinct prefix, (prefixes, width), and for each sequence the row of that table
        after each of its tokens.
    """
    tree = TokenTree()
    paths = [tree.extend(Branch.empty(value), tokens) for tokens, value in zip(sequences, temperatures, strict=True)]
    return run_tokens(policy, tree.take_pending()), [torch.from_numpy(path.slots) for path in paths]


def _passes(stretches: list[Stretch], size: int) -> Iterator[list[Stretch]]:
    """Split `stretches`, in order, into passes of at most `size` tokens. A longer stretch has a pass of its own."""
    begin = tokens = 0
    for end, stretch in enumerate(stretches):
        if tokens and tokens + len(stretch.tokens) > size:
            yield stretches[begin:end]
            begin, tokens = end, 0
        tokens += len(stretch.tokens)
    yield stretches[begin:]


class TreeDecoder:
    """Runs sequences that join, branch and end. Forking copies no keys, and memory grows with the distinct tokens.

    Args:
        spare_tokens: How many tokens of ended sequences stay cached, for later prompts that begin with them.
    """

    def __init__(self, spare_tokens: int = 0) -> None:
        self.spare_tokens = spare_tokens
        self.tree = TokenTree()
        self.paths: list[Branch] = []
        self._cache = SlotCache()

    def advance(
        self, policy: Policy, parents: Tensor, tokens: Tensor, prompts: Sequence[tuple[list[int], float]] = ()
    ) -> Tensor:
        """Replace the sequences by `parents`, each followed by its token, and then by `prompts` at their temperatures.

        Returns:
            The last hidden state of each new sequence, (sequences, width).
        """
        children: dict[tuple[int, int], Branch] = {}
        paths = []
        for parent, token in zip(parents.tolist(), tokens.tolist(), strict=True):
            key = (self.paths[parent].slots[-1], token)
            if key not in children:
                children[key] = self.tree.extend(self.paths[parent], [token])
            paths.append(children[key])
        started = [self.tree.extend(Branch.empty(temperature), prompt) for prompt, temperature in prompts]
        self.paths = paths + started
        self.tree.keep([*children.values(), *started], self.spare_tokens)
        self._cache.reserve(self.tree.size)
        return self._run_pending(policy)

    def _run_pending(self, policy: Policy) -> Tensor:
        ends = [int(path.slots[-1]) for path in self.paths]
        is_end = set(ends)
        rows: dict[int, int] = {}  # For each slot that ends a sequence, this is its row among the kept hidden states.
        parts = []
        for stretches in _passes(self.tree.take_pending(), _CPU_PASS if policy.device.type == "cpu" else _GPU_PASS):
            hidden = run_tokens(policy, stretches, self._cache)
            slots = [slot for tokens, own, _ in stretches for slot in own[-len(tokens) :].tolist()]
            kept = [place for place, slot in enumerate(slots) if slot in is_end]
            rows |= {slots[place]: len(rows) + index for index, place in enumerate(kept)}
            if len(kept) < len(slots):  # This copies, since a view would keep all of `hidden`.
                hidden = hidden[to_device(torch.tensor(kept), hidden.device)]
            parts.append(hidden)
        return take_rows(torch.cat(parts), torch.tensor([rows[slot] for slot in ends]))


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]` for indices on the CPU. The result is a view if the rows are consecutive."""
    first = (places := rows.tolist())[0]
    if places == [*range(first, first + len(places))]:
        return table[first : first + len(places)]
    return table[to_device(rows, table.device)]
