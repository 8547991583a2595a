"""Sequential Monte Carlo toward p^(1/T), as one batched decode."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .decoding import Decoder, draw, pick, reference_body, temper
from .frozen_linear import FrozenLinear
from .length import length_costs
from .network import OutputHead, evaluation_mode

RESAMPLE_BELOW = 0.75  # of the number of particles, in effective sample size
LOOKAHEAD_DECAY = 0.5


@dataclass
class ParticleOutput(ModelOutput):
    """One row for each returned sequence. `particles` weighted by `log_weights` approximate the target.

    Args:
        sequences: (rows, length), one particle of each pool, drawn by weight.
        particles: (rows, num_particles, length), the whole final pool.
        log_weights: (rows, num_particles), normalised within each pool.
        effective_sample_size: (rows,), of the final weights.
        log_normalizer: (rows,), the log of an unbiased estimate of Z.
        log_probs: (rows,), log p of the new tokens in `sequences`.
    """

    sequences: Tensor
    particles: Tensor | None = None
    log_weights: Tensor | None = None
    effective_sample_size: Tensor | None = None
    log_normalizer: Tensor | None = None
    log_probs: Tensor | None = None


class PairedDecoder:
    """Next-token distributions of p and q_T for the same rows, in as few passes as the model allows.

    With `myopic`, m stands in for q_T.
    """

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        mask: Tensor,
        temperatures: Tensor,
        heads: list[OutputHead],
        myopic: bool = False,
    ) -> None:
        reference, ones = model.reference().network, torch.ones_like(temperatures)
        self.divide, self.temperatures, self.heads = myopic or model.config.myopic_skip, temperatures, heads
        self.stacked = not myopic and reference is model.language_model and model.config.kind == "adapter"
        if self.stacked:  # p is this same network at T = 1, so both ride in one batch
            both = torch.cat([ones, temperatures])
            self.decoders = [Decoder(model.policy().body, input_ids.repeat(2, 1), mask.repeat(2, 1), both)]
        else:
            self.decoders = [Decoder(reference_body(reference), input_ids, mask, ones)]
        if not myopic and reference is not model.language_model:
            self.decoders.append(Decoder(model.policy().body, input_ids, mask, temperatures))

    @staticmethod
    def heads_of(model: Any) -> list[OutputHead]:
        """p's output layer, then q_T's if it has its own."""
        return [OutputHead.of(network) for network in dict.fromkeys([model.reference().network, model.language_model])]

    def log_probs(self) -> tuple[Tensor, Tensor]:
        """log p and log q_T, each (rows, vocabulary)."""
        logits = [head(decoder.hidden) for head, decoder in zip(self.heads, self.decoders, strict=False)]
        p, q = logits[0].chunk(2) if self.stacked else (logits[0], logits[-1])
        return p.log_softmax(-1), (q / self.temperatures[:, None] if self.divide else q).log_softmax(-1)

    def advance(self, tokens: Tensor) -> None:
        for decoder in self.decoders:
            decoder.advance(tokens.repeat(2) if self.stacked else tokens)

    def select(self, rows: Tensor) -> None:
        for decoder in self.decoders:
            decoder.select(torch.cat([rows, rows + len(self.temperatures)]) if self.stacked else rows)
        self.temperatures = self.temperatures[rows]


def effective_sample_size(log_weights: Tensor) -> Tensor:
    return 1 / log_weights.softmax(-1).square().sum(-1)


def systematic_ancestors(log_weights: Tensor, offsets: Tensor) -> Tensor:
    """For (pools, particles) weights and one offset in [0, 1) a pool, the particle that each slot copies."""
    size = log_weights.shape[1]
    return draw(log_weights.softmax(-1), (torch.arange(size, device=offsets.device) + offsets[:, None]) / size)


def _log_mean_exp(log_weights: Tensor) -> Tensor:
    return log_weights.logsumexp(-1) - math.log(log_weights.shape[-1])


def _resample(log_weights: Tensor, twist: Tensor, live: Tensor) -> tuple[Tensor, Tensor] | None:
    """Resample the running pools that need it, on weight times twist. All are (pools, particles).

    Returns the row that each slot copies and the new weights, from which the twist is divided out again.
    """
    pools, size = log_weights.shape
    twisted = log_weights + twist
    due = (effective_sample_size(twisted) < RESAMPLE_BELOW * size) & live.any(1)
    if not due.any():
        return None
    own = torch.arange(size, device=twist.device).expand(pools, size)
    ancestors = torch.where(due[:, None], systematic_ancestors(twisted, torch.rand(pools, device=twist.device)), own)
    log_weights = torch.where(due[:, None], _log_mean_exp(twisted)[:, None] - twist.gather(1, ancestors), log_weights)
    return (ancestors + size * torch.arange(pools, device=twist.device)[:, None]).flatten(), log_weights.flatten()


def sample_particles(
    model: Any,
    prompts: tuple[Tensor, Tensor],
    temperatures: Tensor,
    num_particles: int,
    process: Callable[[Tensor, Tensor], Tensor] | None,
    should_stop: Callable[[Tensor, Any], Tensor],
    pad_token_id: int,
    myopic: bool = False,
) -> ParticleOutput:
    """Run one pool on each `num_particles` consecutive rows of `prompts` (ids and mask), which must be equal.

    `process` turns log q_T into the proposal's scores, and `should_stop` marks finished rows, as in `generate`.
    With `myopic` the proposal is m, whatever the model has learned.
    """
    sequences, device = prompts[0], temperatures.device
    costs = length_costs(model.config, temperatures)
    log_weights, log_probs, lookahead = (torch.zeros_like(temperatures) for _ in range(3))
    live = torch.ones_like(temperatures, dtype=torch.bool)
    with evaluation_mode(model), FrozenLinear():
        decoder = PairedDecoder(model, *prompts, temperatures, PairedDecoder.heads_of(model), myopic)
        while True:
            log_p, log_q = decoder.log_probs()
            log_myopic, log_normalizers = temper(log_p, temperatures)
            # The twist anticipates the next weight, and credits what q_T has paid for steps that are still to come.
            twist = (log_normalizers - costs + lookahead).masked_fill(~live, 0)
            if resampled := _resample(*(part.view(-1, num_particles) for part in (log_weights, twist, live))):
                rows, log_weights = resampled
                sequences, live, log_probs, lookahead = (part[rows] for part in (sequences, live, log_probs, lookahead))
                log_normalizers, log_myopic, log_q = log_normalizers[rows], log_myopic[rows], log_q[rows]
                decoder.select(rows)
            log_proposal = log_q if process is None else process(sequences, log_q.clone()).log_softmax(-1)
            tokens = draw(log_proposal.exp(), torch.rand(len(live), 1, device=device))[:, 0]
            chosen = pick(log_myopic, tokens)
            log_weights += (log_normalizers - costs + chosen - pick(log_proposal, tokens)).masked_fill(~live, 0)
            log_probs += ((chosen + log_normalizers) * temperatures).masked_fill(~live, 0)
            lookahead = LOOKAHEAD_DECAY * (lookahead + pick(log_q, tokens) - chosen)
            sequences = torch.cat([sequences, tokens.masked_fill(~live, pad_token_id)[:, None]], 1)
            live = live & ~should_stop(sequences, None)
            if not live.any():
                break
            decoder.advance(tokens)
    log_weights = log_weights.view(-1, num_particles)
    if not log_weights.isfinite().all():
        raise ValueError("Some particles were left with no token to draw. Loosen the options that forbid tokens.")
    particles = sequences.view(len(log_weights), num_particles, -1)
    winners = draw(log_weights.softmax(-1), torch.rand(len(log_weights), 1, device=device))[:, 0]
    return ParticleOutput(
        sequences=particles[torch.arange(len(winners), device=device), winners],
        particles=particles,
        log_weights=log_weights.log_softmax(-1),
        effective_sample_size=effective_sample_size(log_weights),
        log_normalizer=_log_mean_exp(log_weights),
        log_probs=pick(log_probs.view_as(log_weights), winners),
    )
