"""How one request is decoded."""

from dataclasses import dataclass
from typing import Literal

from ..lm.sampling_params import check_repeats


@dataclass(frozen=True)
class Settings:
    """The options of `generate` that a request can set. With `num_particles=0` there are no particles."""

    max_new_tokens: int
    long_horizon_temperature: float = 1.0
    temperature: float = 1.0
    num_particles: int = 0
    length_policy: str = "stepwise"
    neutral_repeats: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    seed: int | None = None
    stream: bool = False
    from_reference: bool = False  # sample p, whatever the model has learned
    keep_special_tokens: bool = False  # some models mark their tool calls with them

    def __post_init__(self) -> None:
        if 0 < self.temperature < 1e-6:
            raise ValueError(f"`temperature` must be 0, or at least 1e-6, not {self.temperature}.")
        if self.num_particles:
            check_repeats(self.length_policy, self.neutral_repeats)
            if self.temperature == 0:
                raise ValueError(
                    "`temperature=0` is greedy decoding, which cannot be used with particles. "
                    "Leave `temperature` at 1, or set `num_particles` to 0."
                )

    @property
    def source(self) -> Literal["particles", "reference", "model"]:
        """Which predictions decoding needs. Only requests that agree in this can share a batch."""
        return "particles" if self.num_particles else "reference" if self.from_reference else "model"
