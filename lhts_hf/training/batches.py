"""From a collated batch to one that can be trained on: temperatures drawn, completions sampled, scores from p."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.estimators import Scores
from ..core.temperatures import TemperatureSchedule
from ..core.weights import Segments, find_segments
from ..data.tokenizing import IGNORED, TEMPERATURE
from ..lm.decode_vocabulary import is_end, pick, temper
from ..lm.model_network import evaluation_mode
from ..lm.model_policy import Policy
from ..lm.model_prefix import Prompts, Rows, add_start_tokens, check_context, check_position_ids, pad_left, positions_of
from ..lm.model_temperatures import as_temperatures
from ..lm.particles_length import length_costs
from ..lm.particles_repeats import repeats_by_column
from ..lm.sampling_traces import sample_completions
from ..model import LHTSForCausalLM
from .score_cache import ScoreCache
from .shared_pass import shared_hidden_states

Collated = dict[str, Tensor]  # `input_ids`, and any of `attention_mask`, `labels` and a temperature for each row


@dataclass
class Batch:
    """Rows with their start tokens. `segments` and `after_repeat` are on the CPU; column i is about token i + 1."""

    input_ids: Tensor
    attention_mask: Tensor
    temperatures: Tensor
    segments: Segments
    after_repeat: Tensor
    scores: Scores | None = None  # known already if the rows were sampled

    @property
    def live(self) -> Tensor:
        return self.segments.live.to(self.input_ids.device)

    @property
    def targets(self) -> Tensor:
        return self.input_ids[:, 1:][self.live]

    @property
    def labels(self) -> Tensor:
        return self.input_ids.masked_fill(~pad(self.live, (1, 0)), IGNORED)

    def hidden_states(self, policy: Policy, share_opening: bool = False) -> Tensor:
        """The state that each live token is predicted from."""
        rows = (self.input_ids[:, :-1], self.attention_mask[:, :-1], self.temperatures)
        hidden = shared_hidden_states(policy, *rows) if share_opening else None
        return (policy.hidden_states(*rows) if hidden is None else hidden)[self.live]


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
    source: str
    max_new_tokens: int
    chunk_size: int
    neutral_repeats: int
    cache: ScoreCache | None = None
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
        if self.source == "corpus":
            keep = keep & ((inputs.get("labels", input_ids) != IGNORED) & keep).cumsum(1).eq(0)
        prompts = [row[kept].tolist() for row, kept in zip(input_ids, keep, strict=True)]
        return pad_left(prompts, self.model.config.start_token_id, input_ids.device)

    @staticmethod
    def _mask(inputs: Collated) -> Tensor:
        mask = inputs.get("attention_mask")
        mask = torch.ones_like(inputs["input_ids"]) if mask is None else mask
        check_position_ids(inputs.get("position_ids"), mask)
        return mask

    def make(self, inputs: Collated, key: tuple[int, ...], first_row: int) -> Batch:
        rows = len(inputs["input_ids"])
        uniforms = row_uniforms(key, first_row, rows, 1 + self.max_new_tokens)
        if inputs.get(TEMPERATURE) is None:
            temperatures = self.schedule.draw(uniforms[:, 0])
        else:
            temperatures = as_temperatures(inputs[TEMPERATURE], TEMPERATURE, rows)
        if self.source == "corpus":
            return self._from_corpus(inputs, temperatures)
        return self._sample(self.prompts(inputs).at(temperatures), uniforms[:, 1:])

    def _batch(self, input_ids: Tensor, mask: Tensor, trained: Tensor, temperatures: Tensor) -> Batch:
        live = (trained & (positions_of(mask) > 0))[:, 1:]
        ends = is_end(input_ids[:, 1:], self.model.end_token_ids)
        after_repeat = repeats_by_column(input_ids, mask, self.neutral_repeats)[:, :-1]
        return Batch(input_ids, mask, temperatures, find_segments(live.cpu(), ends.cpu()), after_repeat)

    def _from_corpus(self, inputs: Collated, temperatures: Tensor) -> Batch:
        labels = inputs.get("labels", inputs["input_ids"])
        if ((labels != IGNORED) & (labels != inputs["input_ids"])).any():
            raise ValueError("The collator's `labels` must equal `input_ids`, unshifted, or be -100.")
        rows = add_start_tokens(inputs["input_ids"], self._mask(inputs), self.model.config.start_token_id)
        check_context(int(rows.attention_mask.sum(1).max()), self.model.config.context_length, "Lower `max_length`.")
        trained = pad(labels != IGNORED, (rows.shift, 0))
        return self._batch(rows.input_ids, rows.attention_mask, trained, temperatures)

    def _sample(self, prompts: Prompts, uniforms: Tensor) -> Batch:
        q = self.model.policy() if self.source == "model" else None
        ends = self.model.end_token_ids
        drawn = sample_completions(self.reference(), prompts, uniforms, ends, self.source == "myopic", q)
        width = prompts.input_ids.shape[1]
        batch = self._batch(
            torch.cat([prompts.input_ids, drawn.tokens], 1),
            torch.cat([prompts.attention_mask, drawn.live.long()], 1),
            pad(drawn.live, (width, 0)),
            prompts.temperatures,
        )
        by_step = torch.stack([drawn.log_probs, drawn.log_normalizers, drawn.log_proposal, drawn.divergences])
        log_p, log_s, log_proposal, divergences = pad(by_step.cpu(), (width - 1, 0))
        batch.scores = self._as_scores(
            batch, prompts.temperatures, log_p, log_s, log_proposal, drawn.hidden[drawn.live]
        )
        batch.scores.divergences = divergences
        return batch

    def _as_scores(
        self, batch: Batch, temperatures: Tensor, log_p: Tensor, log_s: Tensor, log_proposal: Tensor, hidden: Tensor
    ) -> Scores:
        settings = temperatures, length_costs(self.model.config, temperatures), self.schedule.bins(temperatures)
        cap = self.max_new_tokens or None
        return Scores(batch.segments, log_p, log_s, log_proposal, *settings, hidden, cap, batch.after_repeat)

    def scores(self, batch: Batch) -> Scores:
        """p's scores for a batch. Sampled tokens do not pass through p's layers again."""
        return batch.scores or self._score(batch, batch.temperatures[None])[0][0]

    def scores_at_each_bin(self, batch: Batch) -> tuple[list[Scores], list[Tensor]]:
        """The same rows scored as if they had each bin's temperature, and the entropy of m at each of their tokens."""
        return self._score(batch, self.schedule.centers[:, None].expand(-1, len(batch.temperatures)), entropies=True)

    def _hidden(self, batch: Batch) -> Tensor:
        if batch.scores is not None:
            return batch.scores.hidden
        if self.cache is not None and (hidden := self.cache.read(batch.labels, batch.input_ids, batch.attention_mask)):
            return torch.cat(hidden).to(batch.input_ids.device)
        reference = self.reference()
        with evaluation_mode(reference.network), reference.fast_products():
            states = batch.hidden_states(reference)
        if self.cache is not None:
            self.cache.write(batch.labels, batch.input_ids, batch.attention_mask, states)
        return states

    @torch.no_grad()
    def _score(self, batch: Batch, settings: Tensor, entropies: bool = False) -> tuple[list[Scores], list[Tensor]]:
        """Scores for each row of `settings`, which is (settings, rows) of temperatures."""
        hidden = self._hidden(batch)
        targets = batch.targets
        live = batch.segments.live
        token_temperatures = settings[:, live.nonzero()[:, 0]].to(hidden.device)
        log_p = torch.zeros(len(targets), device=hidden.device)
        log_s, entropy = torch.zeros(2, *token_temperatures.shape, device=hidden.device)
        for begin in range(0, len(targets), self.chunk_size):
            part = slice(begin, begin + self.chunk_size)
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
