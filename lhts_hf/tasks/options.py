"""The settings of a task. This imports no torch, so that `--help` can read it quickly."""

import re
from dataclasses import dataclass

from ..options import check_whole, checked_temperatures, option

SAMPLERS = ("greedy", "myopic", "vote", "likeliest", "beam", "particles", "particle_vote", "model", "model_greedy")
MARKERS = ("number", "choice", "text", "contains", "math")
DEFAULT_TEMPERATURE = 0.5
DEFAULT_PARTICLE_TEMPERATURE = 0.1  # as accurate as 0.5 for under half of the rows: docs/accuracy.md
DEFAULT_MYOPIC_TEMPERATURES = (0.3, 0.7)
DEFAULT_PARTICLES = 4


def _with_line_breaks(text: str) -> str:
    """A shell passes `\\n` on as two characters. Text that has real line breaks is taken as it is."""
    return text if "\n" in text else text.replace("\\n", "\n")


@dataclass
class QuestionOptions:
    dataset: str | None = option(None, "A file, folder or Hub data set of questions with their answers.")
    limit: int | None = option(None, "Use only the first this many questions.")
    question_column: str | None = option(None, "By default question, problem, prompt, query or the like.")
    answer_column: str | None = option(None, "By default answer, answers, target, label or the like.")
    context_column: str | None = option(None, "A text to put before the question. By default context or passage.")
    choices_column: str | None = option(None, "A list to choose from. By default choices or options.")
    chat: bool = option(False, "Send each question as a user's message, through the chat template.")
    system_prompt: str | None = option(None, "A system message, or without --chat a text that opens the prompt.")
    template: str | None = option(None, r"The prompt, with columns in braces, such as 'Q: {question}\nA:'.")
    examples: str | None = option(None, "A source of worked examples to show first, with the same columns.")
    num_examples: int | None = option(None, "How many to show. With no --examples, the first questions become them.")
    stop: list[str] | None = option(None, "Texts that end a reply. After examples with no --chat, a blank line does.")
    marker: str | None = option(
        None, f"How to mark: {', '.join(MARKERS)}, or your function as file.py:name. By default it follows the answers."
    )
    answer_pattern: str | None = option(
        None, "A regular expression. Only its last match, or that one's group, is marked."
    )

    def __post_init__(self) -> None:
        if not self.dataset:
            raise ValueError("Give the questions as --dataset: a table with columns such as question and answer.")
        check_whole("limit", self.limit, 1)
        check_whole("num_examples", self.num_examples, 0)
        if self.marker is not None and self.marker not in MARKERS and ":" not in self.marker:
            raise ValueError(f"--marker must be one of {', '.join(MARKERS)} or file.py:name, not {self.marker!r}.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"--answer_pattern is not a valid regular expression: {error}.") from None
        if "" in (self.stop or []):
            raise ValueError("--stop cannot be empty.")
        self.stop = self.stop and [_with_line_breaks(text) for text in self.stop]
        self.template = self.template and _with_line_breaks(self.template)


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
