"""The settings of a task. This imports no torch, so that `--help` can read it quickly."""

import re
from dataclasses import dataclass

from ..data.options import PromptOptions
from ..options import check_whole, checked_temperatures, option

SAMPLERS = ("greedy", "myopic", "vote", "likeliest", "beam", "particles", "particle_vote", "model", "model_greedy")
MARKERS = ("number", "choice", "text", "contains", "math")
DEFAULT_TEMPERATURE = 0.5
DEFAULT_PARTICLE_TEMPERATURE = 0.1  # as accurate as 0.5 for under half of the rows: docs/accuracy.md
DEFAULT_MYOPIC_TEMPERATURES = (0.3, 0.7)
DEFAULT_PARTICLES = 4


@dataclass
class QuestionOptions(PromptOptions):
    dataset: str | None = option(None, "A file, folder or Hub data set of questions with their answers.")
    limit: int | None = option(None, "Use only the first this many questions.")
    marker: str | None = option(
        None, f"How to mark: {', '.join(MARKERS)}, or your function as file.py:name. By default it follows the answers."
    )
    answer_pattern: str | None = option(
        None, "A regular expression. Only its last match, or that one's group, is marked."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dataset:
            raise ValueError("Give the questions as --dataset: a table with columns such as question and answer.")
        check_whole("limit", self.limit, 1)
        if self.marker is not None and self.marker not in MARKERS and ":" not in self.marker:
            raise ValueError(f"--marker must be one of {', '.join(MARKERS)} or file.py:name, not {self.marker!r}.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"--answer_pattern is not a valid regular expression: {error}.") from None


@dataclass
class SamplerOptions:
    samplers: list[str] | None = option(None, f"Some of {', '.join(SAMPLERS)}. By default all that apply.")
    long_horizon_temperature: list[float] | None = option(
        None,
        f"One or more values of T. By default {DEFAULT_PARTICLE_TEMPERATURE} for particles, and {DEFAULT_TEMPERATURE} "
        "for their vote and a trained model.",
    )
    num_particles: list[int] | None = option(
        None, f"One or more values of K: particles, beams, and samples in a vote. By default {DEFAULT_PARTICLES}."
    )
    myopic_temperatures: list[float] | None = option(
        None, f"For myopic, vote and likeliest. By default {' and '.join(map(str, DEFAULT_MYOPIC_TEMPERATURES))}."
    )
    num_picking: int | None = option(
        None, "Questions set aside to pick settings on. By default a third, up to 200, if there are at least 50."
    )
    max_new_tokens: int = option(256, "The longest reply.")
    batch_size: int = option(32, "Rows decoded at once. K particles, beams or samples are K rows.")
    seed: int = option(0, "Seeds the samples.")

    def __post_init__(self) -> None:
        if unknown := [name for name in self.samplers or [] if name not in SAMPLERS]:
            raise ValueError(f"There is no sampler {unknown[0]!r}. Choose from {', '.join(SAMPLERS)}.")
        for name in ("long_horizon_temperature", "myopic_temperatures"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, sorted(set(checked_temperatures(name, given))))
        for size in self.num_particles or []:
            check_whole("num_particles", size, 1)
        for name, least in (("num_picking", 0), ("max_new_tokens", 1), ("batch_size", 1), ("seed", 0)):
            check_whole(name, getattr(self, name), least)
