"""The particles' deterministic search: the K heaviest prefixes that are within a margin of the leader."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .decode_pools import Pool
from .particles_method import FLOOR, DistinctParticles, Particles
from .particles_selection import Choice


@dataclass
class ParticleSearch(DistinctParticles):
    """Particles that keep the heaviest children and return the heaviest output, where sampling would draw them.

    A prefix with under FLOOR / K of the leader's weight is dropped, which is T * log(K / FLOOR) nats of log p. So T
    sets the cost, and the batch shrinks to one row where the model is sure.
    """

    run_on: bool = True

    def _choose(self, state: Particles, log_priorities: Tensor, is_last: bool, uniforms: Tensor) -> Choice:
        named = log_priorities[..., :-1]  # no token among the rest can be one of the K heaviest
        heaviest, places = named.flatten(1).topk(self.branches)
        best_ended = state.ended.log_weights.amax(1, keepdim=True)
        is_near = heaviest >= torch.maximum(heaviest[:, :1], best_ended) + math.log(FLOOR / self.branches)
        can_win = log_priorities.logsumexp((1, 2))[:, None] > best_ended
        return Choice(
            filled=is_near & can_win & (heaviest > -math.inf),
            parents=places // named.shape[2],
            ranks=places % named.shape[2],
            depths=torch.zeros_like(heaviest),
            log_threshold=torch.full_like(best_ended, -math.inf),
        )

    def _thin(self, ended: Pool, finished: Pool, log_live: Tensor, uniforms: Tensor) -> Pool:
        """Keep the K heaviest outputs, without those so light that they could not win and would hold up a stream."""
        kept = ended.join(finished).best(self.branches)
        log_floor = torch.maximum(log_live[:, None], kept.log_weights[:, :1]) + 2 * math.log(FLOOR / self.branches)
        return kept.only(kept.log_weights >= log_floor)

    def _bound_delay(self, state: Particles, uniforms: Tensor) -> Particles:
        """A stream waits until the search agrees, so that it gives the same reply."""
        return state

    def result(self, state: Particles) -> tuple[Pool, Pool, Tensor]:
        pool, _, log_normalizer = super().result(state)
        return pool, pool.best(1), log_normalizer
