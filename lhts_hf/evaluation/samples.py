"""What the engine is asked for, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Sampler:
    """A token at a time: q_T, or p if `long_horizon_temperature` is None, then a myopic temperature, then top-p."""

    long_horizon_temperature: float | None = None
    myopic_temperature: float | tuple[float, ...] = 1.0  # one value, or one for each output. 0 is greedy.
    top_p: float = 1.0
    forbidden: tuple[int, ...] = ()  # tokens that are never drawn
    scored: bool = True  # whether p runs beside q_T. If not, `log_probs` are q_T's, before the myopic temperature.


@dataclass(frozen=True)
class ParticleSampler:
    """One pool of distinct particles for each output."""

    long_horizon_temperature: float
    num_particles: int
    length_cost: float | None = None  # mu: 0 is the exact policy, and None the stepwise one
    neutral_repeats: int = 0
    steered: bool = True  # whether a trained model's q_T sets the priorities
    run_on: bool = False  # under the stepwise policy, keep every ended output with its share, for a vote


@dataclass(frozen=True)
class BeamSampler:
    """The best output of beam search on p."""

    num_beams: int


class Weighted(NamedTuple):
    tokens: list[int]
    weight: float


@dataclass
class Samples:
    """One entry for each output. Outputs of one prompt are next to each other."""

    tokens: list[list[int]] = field(default_factory=list)  # with the token that ended it, if one did
    end_token_ids: Sequence[int] = ()
    log_probs: list[float] = field(default_factory=list)  # log p(output)
    rows: list[int] = field(default_factory=list)  # its cost: next-token predictions, of p and of q_T
    # The next two are summed over the vocabulary at each step, which lowers their noise. Particles have neither.
    expected_log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    # Only particles have these.
    log_normalizers: list[float] = field(default_factory=list)
    pools: list[list[Weighted]] = field(default_factory=list)

    @property
    def stopped(self) -> list[bool]:
        return [row[-1] in self.end_token_ids for row in self.tokens]

    def elbo(self, temperature: float, length_cost: float) -> np.ndarray:
        """Unbiased estimates of E[log p / T - length_cost * length - log q], or log Z-hat, which bounds it below."""
        if self.log_normalizers:
            return np.array(self.log_normalizers)
        lengths = np.array([len(row) for row in self.tokens])
        return np.array(self.expected_log_probs) / temperature + np.array(self.entropies) - length_cost * lengths
