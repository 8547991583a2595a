"""Predict next tokens with a model in torch. `decode` runs one decoding method on that predictor to its end."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from operator import eq

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.fsdp import is_fsdp_managed_module

from ...model.attention import takes_trees
from ...model.merging import merged_weights
from ...model.network import evaluation_mode, traits_of
from ...model.placement import to_device
from ...model.policy import Policy
from ...model.prefix import Prompts
from ...sampling.loop import Extension, Method, Prediction, Start, State, run_alone
from .rows import WORTH_SHARING, BatchDecoder, UnpaddedDecoder
from .trees import TreeDecoder, take_rows

_FEW_PROMPTS = 8
_NONE = -1


@dataclass
class _Lane:
    """The sequences that one pass of a network extends together.

    A running row of the decoding loop has one sequence, or two if it needs the predictions of both p and q_T.
    """

    policy: Policy
    # (2, rows): the index of the sequence that gives each row's `log_p`, and of any other that gives its `log_q`.
    places: Tensor
    decoder: TreeDecoder | BatchDecoder | UnpaddedDecoder | None = None  # A batch gets one at its first pass.
    temperatures: Tensor = field(default_factory=lambda: torch.zeros(0))  # of each sequence
    parents: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # for the coming pass
    tokens: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    joining: list[Prompts] = field(default_factory=list)
    widths: range = range(0)  # All the prompts of a batch that has not yet run may be padded to these widths.

    def follow(self, extension: Extension, rows: int) -> None:
        """Keep the sequences of the rows that continue. With the rows that are about to join, there are `rows`."""
        places = self.places[:, extension.parents]
        is_own = places != _NONE
        self.parents = places[is_own]
        self.tokens = extension.tokens.expand(2, -1)[is_own]
        self.temperatures = self.temperatures[self.parents]
        self.places = torch.full((2, rows), _NONE)
        self.places[:, : places.shape[1]][is_own] = torch.arange(len(self.parents))
        self.joining = []

    def join(self, prompts: Prompts, table: int, first_row: int) -> None:
        count = len(prompts.input_ids)
        self.places[table, first_row : first_row + count] = len(self.temperatures) + torch.arange(count)
        self.temperatures = torch.cat([self.temperatures, prompts.temperatures])
        self.joining.append(prompts)

    def run(self, policy: Policy) -> Tensor:
        """Return each sequence's last hidden state. `policy` may be a quicker equivalent of the lane's own."""
        if isinstance(self.decoder, TreeDecoder):
            prompts = [pair for part in self.joining for pair in part.unpadded()]
            return self.decoder.advance(policy, self.parents, self.tokens, prompts)
        if self.decoder is None:
            kind = BatchDecoder if traits_of(policy.network).pads else UnpaddedDecoder
            parts = [part.padded_to(self.widths.start) for part in self.joining]
            self.decoder = kind(policy, Prompts(*map(torch.cat, zip(*parts, strict=True))))
        else:
            self.decoder.advance(self.parents, self.tokens)
        return self.decoder.hidden

    def distinct(self) -> tuple[Tensor, Tensor]:
        """Return the indices of the distinct sequences, and for each sequence its place among those."""
        each = torch.arange(len(self.temperatures))
        ends = [int(path.slots[-1]) for path in self.decoder.paths] if isinstance(self.decoder, TreeDecoder) else []
        if len(set(ends)) == len(ends):
            return each, each
        distinct, which = torch.tensor(ends).unique(return_inverse=True)
        return torch.empty_like(distinct).scatter_(0, which, each), which


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _suits_a_tree(policy: Policy, start: Start) -> bool:
    """Return whether these prompts should run as a tree of tokens, and not as a padded batch.

    A tree copies the keys of unrelated sequences at each step, which a batch does not. So on a CPU a batch is quicker
    for many prompts with one reply each, unless it would run many more tokens, as padding or as repeated prefixes.
    """
    if not takes_trees(policy.network):
        return False
    count, width = start.prompts.input_ids.shape
    if policy.device.type != "cpu" or start.branches > 1 or count <= _FEW_PROMPTS:
        return True
    prompts = sorted(tokens for tokens, _ in start.prompts.unpadded())
    distinct = [prompts[0], *(second for first, second in pairwise(prompts) if first != second)]
    if len(distinct) <= _FEW_PROMPTS or 2 * len(distinct) <= count:
        return True
    shared = [sum(takewhile(bool, map(eq, first, second))) for first, second in pairwise(distinct)]
    in_tree = sum(map(len, distinct)) - sum(shared)
    in_batch = len(distinct) * (width - min(shared)) + min(shared)
    return in_batch > in_tree * 9 / 8 + len(distinct) * WORTH_SHARING


class TorchPredictor:
    """Runs p and q_T in as few passes as the model allows.

    Args:
        p: The base model, or the only model to run.
        q: The trained model, if there is one.
        merges: Whether to add the adapter into a copy of the weights while all rows are at one temperature.
        spare_tokens: How many tokens of ended rows stay cached for later prompts, if the model takes trees.
    """

    def __init__(self, p: Policy, q: Policy | None = None, merges: bool = False, spare_tokens: int = 0) -> None:
        if is_fsdp_managed_module((q or p).network):  # Processes would differ in their steps, and hang.
            raise ValueError("A model that FSDP has sharded cannot sample this way. Save it, and load it whole.")
        self.p = p
        self.q = q or p
        self.merges = merges
        self.spare_tokens = spare_tokens
        # An adapter model at T = 1 is p, so both can run in one pass and the weights are read once.
        self._p_is_q_at_one = q is not None and q.network is p.network and q.is_base_at_one
        self._merged: dict[float, Policy] = {}
        self.clear()

    def clear(self) -> None:
        self._lanes: list[_Lane] = []
        self._temperatures = torch.zeros(0)

    def advance(self, extension: Extension, starts: Sequence[Start]) -> Prediction:
        first = len(extension.parents)
        self._temperatures = torch.cat(
            [self._temperatures[extension.parents], *(start.prompts.temperatures for start in starts)]
        )
        for lane in self._lanes:
            lane.follow(extension, len(self._temperatures))
        for start in starts:
            self._join(start, first)
            first += len(start.prompts.input_ids)
        self._lanes = [lane for lane in self._lanes if len(lane.temperatures) or isinstance(lane.decoder, TreeDecoder)]
        lanes = [lane for lane in self._lanes if len(lane.temperatures)]
        with torch.no_grad(), self.p.fast_products():
            return self._predict(lanes, may_merge=len(extension.parents) == 0)

    def _join(self, start: Start, first_row: int) -> None:
        base = start.prompts
        if self.p.prefix is None:
            base = base._replace(temperatures=torch.ones_like(base.temperatures))
        sequences = {
            "base": [(self.q if self._p_is_q_at_one else self.p, base)],
            "trained": [(self.q, start.prompts)],
        }
        sequences["both"] = sequences["base"] + sequences["trained"]
        width = base.input_ids.shape[1]
        widths = range(width, width + start.padding + 1)
        for table, (policy, prompts) in enumerate(sequences[start.reads]):
            trees = [lane for lane in self._lanes if isinstance(lane.decoder, TreeDecoder) and lane.policy is policy]
            wants_tree = bool(trees) or _suits_a_tree(policy, start)
            batches = [lane for lane in self._lanes if lane.decoder is None and _common(lane.widths, widths)]
            lane = next((lane for lane in (trees if wants_tree else batches) if lane.policy is policy), None)
            if lane is None:
                decoder = TreeDecoder(self.spare_tokens) if wants_tree else None
                lane = _Lane(policy, torch.full((2, len(self._temperatures)), _NONE), decoder, widths=widths)
                self._lanes.append(lane)
            lane.widths = _common(lane.widths, widths)
            lane.join(prompts, table, first_row)

    def _quickest(self, lane: _Lane, may_merge: bool) -> Policy:
        """Return the lane's policy. If its sequences have one temperature, return one that skips the adapter's work."""
        temperature, *others = set(lane.temperatures.tolist())
        if others or not self._p_is_q_at_one:
            return lane.policy
        if temperature == 1:
            return self.p
        if self.merges and may_merge:  # Merging takes time, which running rows should not wait for.
            self._merged = {}
            self._merged[temperature] = replace(self.q, merged=merged_weights(self.q.network, lane.temperatures))
        return self._merged.get(temperature, lane.policy)

    def _predict(self, lanes: list[_Lane], may_merge: bool) -> Prediction:
        states: list[Tensor] = []
        tables = []
        places = torch.full((2, len(self._temperatures)), _NONE)
        for lane in lanes:
            network = lane.policy.network
            with evaluation_mode(network) if network.training else nullcontext():
                hidden = lane.run(self._quickest(lane, may_merge))
            distinct, which = lane.distinct()
            hidden = take_rows(hidden, distinct)
            places = torch.where(lane.places == _NONE, places, which[lane.places] + sum(map(len, states)))
            head = self.p.head if self._p_is_q_at_one else lane.policy.head
            states.append(hidden)
            tables.append(lane.policy.normalize(head(hidden), lane.temperatures[distinct]))

        table = tables[0] if len(tables) == 1 else torch.cat([part.to(tables[0].device) for part in tables])
        log_p = take_rows(table, places[0])
        log_q = log_p
        if (places[1] != _NONE).any():
            log_q = take_rows(table, torch.where(places[1] == _NONE, places[0], places[1]))
        if len(lanes) > 1:  # A full finetune's p may be another width than its q.
            width = next(part.shape[1] for lane, part in zip(lanes, states, strict=True) if (lane.places[0] >= 0).any())
            states = [torch.cat([pad(part.to(table.device), (0, width - part.shape[1])) for part in states])]
        temperatures = to_device(self._temperatures, table.device)
        return Prediction(take_rows(states[0].to(table.device), places[0]), log_p, log_q, temperatures)


def decode(
    method: Method[State],
    prompts: Prompts,
    p: Policy,
    q: Policy | None = None,
    on_step: Callable[[State], None] | None = None,
) -> State:
    """Run `method` until it extends no row, and return its last state. To run q_T alone, give it as `p`."""
    with evaluation_mode(p.network), evaluation_mode((q or p).network):
        return run_alone(method, prompts, TorchPredictor(p, q), "base" if q is None else "both", on_step)
