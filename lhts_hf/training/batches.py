"""From a collated batch to one that can be trained on: temperatures drawn, completions sampled, scores from p."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.estimators import Scores
from ..core.temperatures import TemperatureSchedule
from ..core.weights import Segments, find_segments
from ..data.preparing import collate
from ..data.tokenizing import IGNORED, TEMPERATURE
from ..lm.decode_vocabulary import is_end, pick, temper
from ..lm.model_attention import takes_trees
from ..lm.model_network import evaluation_mode
from ..lm.model_policy import Policy
from ..lm.model_prefix import Prompts, Rows, add_start_tokens, check_context, check_position_ids, pad_left, positions_of
from ..lm.model_temperatures import as_temperatures
from ..lm.particles_length import length_costs
from ..lm.particles_repeats import repeats_by_column
from ..model import LHTSForCausalLM
from .options import LHTSOptions
from .pool_files import POOL, StoredPool
from .pools import COPY, PoolMaker
from .sampling import sample_replies
from .score_cache import ScoreCache
from .sources import SampleSource
from .token_trees import TokenTree

Collated = dict[str, Any]  # `input_ids`, and any of `attention_mask`, `labels`, a temperature and a pool for each row


@dataclass
class Batch:
    """Rows with their start tokens, one for each reply. Column i of `segments` and `after_repeat` is about token i + 1.

    All but `input_ids` and `attention_mask` are on the CPU.
    """

    input_ids: Tensor
    attention_mask: Tensor
    temperatures: Tensor
    segments: Segments
    after_repeat: Tensor
    owners: Tensor  # (rows,): the collated row that each came from, in order
    shares: Tensor  # (rows,): how much each counts, which is 1 unless it is of a pool
    is_sampled: bool
    scores: Scores | None = None  # known already if the rows were sampled one token at a time

    @property
    def live(self) -> Tensor:
        return self.segments.live.to(self.input_ids.device)

    @property
    def targets(self) -> Tensor:
        return self.input_ids[:, 1:][self.live]

    @property
    def labels(self) -> Tensor:
        return self.input_ids.masked_fill(~pad(self.live, (1, 0)), IGNORED)

    @property
    def token_shares(self) -> Tensor:
        return self.shares[self.segments.live.nonzero()[:, 0]]

    @cached_property
    def tree(self) -> TokenTree:
        """The tokens that a later one is predicted from."""
        mask = self.attention_mask
        return TokenTree.of(self.input_ids[:, :-1], mask[:, :-1] * mask[:, 1:], self.temperatures)

    @property
    def distinct_tokens(self) -> int:
        """How many tokens are trained, if one that sampled replies share counts once."""
        if not self.is_sampled:
            return int(self.segments.live.sum())
        return len(set(zip(self.tree.nodes[self.segments.live].tolist(), self.targets.tolist(), strict=True)))

    def hidden_states(self, policy: Policy) -> tuple[Tensor, Tensor]:
        """The states that live tokens are predicted from, and on the CPU which of them each of those tokens reads."""
        if self.is_sampled and takes_trees(policy.network):
            nodes, states = self.tree.nodes[self.segments.live].unique(return_inverse=True)
            return self.tree.hidden_states(policy)[nodes], states
        hidden = policy.hidden_states(self.input_ids[:, :-1], self.attention_mask[:, :-1], self.temperatures)[self.live]
        return hidden, torch.arange(len(hidden))


def row_uniforms(key: tuple[int, ...], first_row: int, rows: int, columns: int) -> Tensor:
    """Random numbers that depend only on `key` and on each row's place in the whole step.

    So a row gets the same temperature and sample after a resume, and on any split over processes and micro-batches.
    """
    streams = (np.random.default_rng([*key, first_row + row]) for row in range(rows))
    return torch.from_numpy(np.stack([stream.random(columns, dtype=np.float32) for stream in streams]))


@dataclass
class BatchMaker:
    model: LHTSForCausalLM
    schedule: TemperatureSchedule
    source: SampleSource
    options: LHTSOptions
    max_new_tokens: int
    cache: ScoreCache | None = None
    pool_maker: PoolMaker | None = None
    _reference: tuple[object, Policy] | None = None

    def reference(self) -> Policy:
        """p, kept for as long as its device and precision stay, so that its weights are cast only once."""
        fresh = self.model.reference()
        key = (fresh.device, fresh.network.dtype, torch.is_autocast_enabled(fresh.device.type))
        if self._reference is None or self._reference[0] != key:
            self._reference = key, fresh
        return self._reference[1]

    def logits(self, hidden: Tensor) -> Tensor:
        """p's logits for its own hidden states."""
        reference = self.reference()
        with reference.fast_products():
            return reference.head(hidden)

    def prompts(self, inputs: Collated) -> Rows:
        """The rows of a batch, or their masked beginnings if they have completions, padded on the left."""
        input_ids = inputs["input_ids"]
        keep = self._mask(inputs).bool()
        if not self.source.samples:
            keep = keep & ((inputs.get("labels", input_ids) != IGNORED) & keep).cumsum(1).eq(0)
        prompts = [row[kept].tolist() for row, kept in zip(input_ids, keep, strict=True)]
        return pad_left(prompts, self.model.config.start_token_id, input_ids.device)

    @staticmethod
    def _mask(inputs: Collated) -> Tensor:
        mask = inputs.get("attention_mask")
        mask = torch.ones_like(inputs["input_ids"]) if mask is None else mask
        check_position_ids(inputs.get("position_ids"), mask)
        return mask

    def make(self, inputs: Collated, key: tuple[int, ...], first_row: int, wanted: int | None = None) -> Batch:
        """`key` begins with the run's seed. Only the first `wanted` rows are trained, if that is given."""
        rows = len(inputs["input_ids"])
        is_wanted = torch.arange(rows) < (rows if wanted is None else wanted)
        if self.source.pooled:
            return self._from_pools(self._pools(inputs, key, first_row), is_wanted)
        uniforms = row_uniforms(key, first_row, rows, 1 + self.options.samples_per_prompt * self.max_new_tokens)
        temperatures = self._temperatures(inputs, uniforms[:, 0])
        if not self.source.samples:
            return self._from_corpus(inputs, temperatures, is_wanted)
        return self._sample(self.prompts(inputs).at(temperatures), uniforms[:, 1:], is_wanted)

    def _temperatures(self, inputs: Collated, uniforms: Tensor) -> Tensor:
        if inputs.get(TEMPERATURE) is None:
            return self.schedule.draw(uniforms)
        return as_temperatures(inputs[TEMPERATURE], TEMPERATURE, len(uniforms)).cpu()

    def _batch(self, input_ids: Tensor, mask: Tensor, trained: Tensor, temperatures: Tensor, owners: Tensor) -> Batch:
        live = (trained & (positions_of(mask) > 0))[:, 1:]
        ends = is_end(input_ids[:, 1:], self.model.end_token_ids)
        segments = find_segments(live.cpu(), ends.cpu())
        repeats = 0 if self.source.pooled else self.options.neutral_repeats  # a pool's weights have allowed for them
        after_repeat = repeats_by_column(input_ids, mask, repeats)[:, :-1]
        shares = torch.ones(len(owners))
        return Batch(input_ids, mask, temperatures[owners], segments, after_repeat, owners, shares, self.source.samples)

    def _with_replies(self, inputs: Collated, temperatures: Tensor, is_wanted: Tensor, owners: Tensor) -> Batch:
        """A batch of rows that hold their replies already."""
        labels = inputs.get("labels", inputs["input_ids"])
        if ((labels != IGNORED) & (labels != inputs["input_ids"])).any():
            raise ValueError("The collator's `labels` must equal `input_ids`, unshifted, or be -100.")
        rows = add_start_tokens(inputs["input_ids"], self._mask(inputs), self.model.config.start_token_id)
        check_context(int(rows.attention_mask.sum(1).max()), self.model.config.context_length, "Lower `max_length`.")
        trained = pad(labels != IGNORED, (rows.shift, 0)) & is_wanted[owners, None].to(labels.device)
        return self._batch(rows.input_ids, rows.attention_mask, trained, temperatures, owners)

    def _from_corpus(self, inputs: Collated, temperatures: Tensor, is_wanted: Tensor) -> Batch:
        return self._with_replies(inputs, temperatures, is_wanted, torch.arange(len(temperatures)))

    def _pools(self, inputs: Collated, key: tuple[int, ...], first_row: int) -> list[StoredPool]:
        if POOL in inputs:
            return [StoredPool.loads(text, "The data") for text in inputs[POOL]]
        assert self.pool_maker is not None
        prompts = self.prompts(inputs)
        rows = len(prompts.input_ids)
        keys = [[*key, first_row + row] for row in range(rows)]
        if not self.options.fresh_pools:  # a prompt gets the same temperature and pool in every epoch
            tokens = (ids[mask == 1].cpu().numpy() for ids, mask in zip(*prompts[:2], strict=True))
            copies = inputs.get(COPY, [0] * rows)
            keys = [[key[0], zlib.crc32(ids.tobytes()), copy] for ids, copy in zip(tokens, copies, strict=True)]
        streams = [np.random.default_rng(own) for own in keys]
        temperatures = self._temperatures(inputs, torch.tensor([stream.random() for stream in streams]))
        seeds = [int(stream.integers(2**31)) for stream in streams]
        return self.pool_maker.pools(self.reference(), prompts.at(temperatures), seeds)

    def _from_pools(self, pools: list[StoredPool], is_wanted: Tensor) -> Batch:
        rows = []
        owners = []
        shares = []
        for index, pool in enumerate(pools):
            for weight, reply in sorted(zip(pool.weights, pool.replies, strict=True), reverse=True):
                rows.append({"input_ids": pool.prompt + reply, "labels": [IGNORED] * len(pool.prompt) + reply})
                owners.append(index)
                shares.append(weight)
        inputs = {name: self.reference().place(value) for name, value in collate(rows).items()}
        temperatures = torch.tensor([pool.settings.long_horizon_temperature for pool in pools])
        batch = self._with_replies(inputs, temperatures, is_wanted, torch.tensor(owners))
        batch.shares = torch.tensor(shares)
        return batch

    def _sample(self, prompts: Prompts, uniforms: Tensor, is_wanted: Tensor) -> Batch:
        """`uniforms` has `max_new_tokens` columns for each reply that a prompt gets."""
        q = self.model.policy() if self.source.on_policy else None
        uniforms = uniforms.unflatten(1, (-1, self.max_new_tokens))
        drawn = sample_replies(self.reference(), q, prompts, uniforms, self.model.end_token_ids, self.source.tempered)
        owners = torch.arange(len(uniforms)).repeat_interleave(uniforms.shape[1])
        live = drawn.live & is_wanted[owners, None].to(drawn.live.device)
        width = prompts.input_ids.shape[1]
        batch = self._batch(
            torch.cat([prompts.input_ids[owners], drawn.tokens], 1),
            torch.cat([prompts.attention_mask[owners], drawn.live.long()], 1),
            pad(live, (width, 0)),
            prompts.temperatures,
            owners,
        )
        by_step = torch.stack([drawn.log_probs, drawn.log_normalizers, drawn.log_proposal, drawn.divergences])
        log_p, log_s, log_proposal, divergences = pad(by_step.cpu(), (width - 1, 0))
        batch.scores = self._as_scores(batch, batch.temperatures, log_p, log_s, log_proposal, drawn.hidden[live])
        batch.scores.divergences = divergences
        batch.scores.forks = pad(drawn.forks.cpu(), (width - 1, 0))
        return batch

    def _as_scores(
        self, batch: Batch, temperatures: Tensor, log_p: Tensor, log_s: Tensor, log_proposal: Tensor, hidden: Tensor
    ) -> Scores:
        settings = temperatures, length_costs(self.model.config, temperatures), self.schedule.bins(temperatures)
        cap = self.max_new_tokens or None
        return Scores(batch.segments, log_p, log_s, log_proposal, *settings, hidden, cap, batch.after_repeat)

    def scores(self, batch: Batch) -> Scores:
        """p's scores for a batch. Sampled tokens do not pass through p's layers again."""
        if self.source.pooled:  # their weights hold all that p said, so it runs only for a KL term
            zeros = torch.zeros(batch.segments.live.shape)
            hidden = self.hidden(batch) if self.options.kl_beta else torch.empty(0)
            return self._as_scores(batch, batch.temperatures, zeros, zeros, zeros, hidden)
        return batch.scores or self._score(batch, batch.temperatures[None])[0][0]

    def scores_at_each_bin(self, batch: Batch) -> tuple[list[Scores], list[Tensor]]:
        """The same rows scored as if they had each bin's temperature, and the entropy of m at each of their tokens."""
        return self._score(batch, self.schedule.centers[:, None].expand(-1, len(batch.temperatures)), entropies=True)

    def hidden(self, batch: Batch) -> Tensor:
        """The state of p that each live token is predicted from."""
        if batch.scores is not None:
            return batch.scores.hidden
        if self.cache is not None and (hidden := self.cache.read(batch.labels, batch.input_ids, batch.attention_mask)):
            return torch.cat(hidden).to(batch.input_ids.device)
        reference = self.reference()
        with evaluation_mode(reference.network), reference.fast_products():
            distinct, own = batch.hidden_states(reference)
        states = distinct[own]
        if self.cache is not None:
            self.cache.write(batch.labels, batch.input_ids, batch.attention_mask, states)
        return states

    @torch.no_grad()
    def _score(self, batch: Batch, settings: Tensor, entropies: bool = False) -> tuple[list[Scores], list[Tensor]]:
        """Scores for each row of `settings`, which is (settings, rows) of temperatures."""
        hidden = self.hidden(batch)
        targets = batch.targets
        live = batch.segments.live
        token_temperatures = settings[:, live.nonzero()[:, 0]].to(hidden.device)
        log_p = torch.zeros(len(targets), device=hidden.device)
        log_s, entropy = torch.zeros(2, *token_temperatures.shape, device=hidden.device)
        for begin in range(0, len(targets), self.options.chunk_size):
            part = slice(begin, begin + self.options.chunk_size)
            log_probs = self.logits(hidden[part]).log_softmax(-1)
            log_p[part] = pick(log_probs, targets[part])
            for index, temperatures in enumerate(token_temperatures):
                log_myopic, log_s[index, part] = temper(log_probs, temperatures[part])
                if entropies:
                    entropy[index, part] = -log_myopic.exp().mul_(log_myopic).sum(-1)
        log_p, *normalizers = (torch.zeros(live.shape).masked_scatter(live, part.cpu()) for part in (log_p, *log_s))
        log_proposal = log_p if batch.scores is None else batch.scores.log_proposal
        pairs = zip(settings, normalizers, strict=True)
        return [self._as_scores(batch, t, log_p, s, log_proposal, hidden) for t, s in pairs], list(entropy.cpu())
