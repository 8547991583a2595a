"""The samplers that are compared: their settings, what each has to draw, and how it makes one reply of that."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..lm.configuration import LHTSConfig
from .markers import Mark
from .options import (
    DEFAULT_MYOPIC_TEMPERATURES,
    DEFAULT_PARTICLE_TEMPERATURE,
    DEFAULT_PARTICLES,
    DEFAULT_TEMPERATURE,
    SAMPLERS,
    SamplerOptions,
)

OURS = ("particles", "particle_vote", "model", "model_greedy")
TRAINED = ("model", "model_greedy")
FROM_MYOPIC = ("myopic", "vote", "likeliest")  # these share one set of samples for each temperature
# What someone would run instead, on the same budget.
RIVALS = {"particles": "beam", "particle_vote": "vote", "model": "myopic", "model_greedy": "greedy"}
RIVALS |= {"myopic": "greedy", "vote": "beam", "likeliest": "vote", "beam": "vote"}
_LABELS = {
    "greedy": "greedy",
    "myopic": "myopic temperature {T:g}",
    "vote": "vote of {K} at {T:g}",
    "likeliest": "likeliest of {K} at {T:g}",
    "beam": "beam search of {K}",
    "particles": "{K} particles at T = {T:g}",
    "particle_vote": "vote of {K} particles at T = {T:g}",
    "model": "trained model at T = {T:g}",
    "model_greedy": "trained model at T = {T:g}, greedy",
}


class Setting(NamedTuple):
    sampler: str
    temperature: float = 1.0
    size: int = 1

    @property
    def label(self) -> str:
        return _LABELS[self.sampler].format(T=self.temperature, K=self.size)


class Reply(NamedTuple):
    text: str
    log_prob: float
    weight: float  # its share of a pool of particles, else 1
    rows: int  # next-token predictions spent on it
    length: int
    repeats: int  # 4-grams that occurred earlier in it
    cut_off: bool


class Outcome(NamedTuple):
    """What one setting made of one question."""

    reply: Reply
    mark: Mark
    score: float  # the mark's, or for myopic sampling the mean over all samples that were drawn
    rows: float
    seconds: float
    candidates: list[float]  # the scores of the replies that it chose among


def list_settings(options: SamplerOptions, config: LHTSConfig) -> list[Setting]:
    is_trained = config.kind != "untrained"
    names = [name for name in SAMPLERS if name in (options.samplers or SAMPLERS)]
    if not is_trained and (asked := set(options.samplers or []) & set(TRAINED)):
        raise ValueError(f"The sampler {min(asked)!r} needs a trained LHTS checkpoint as --model.")
    low, high = config.trained_temperatures or (DEFAULT_TEMPERATURE, DEFAULT_TEMPERATURE)
    temperatures: dict[str, Sequence[float]] = {
        **dict.fromkeys(FROM_MYOPIC, options.myopic_temperatures or DEFAULT_MYOPIC_TEMPERATURES),
        "particles": options.long_horizon_temperature or [DEFAULT_PARTICLE_TEMPERATURE],
        "particle_vote": options.long_horizon_temperature or [DEFAULT_TEMPERATURE],
        **dict.fromkeys(TRAINED, options.long_horizon_temperature or [min(max(DEFAULT_TEMPERATURE, low), high)]),
    }
    sizes = sorted(set(options.num_particles or [DEFAULT_PARTICLES]))
    return [
        Setting(name, temperature, size)
        for name in names
        if is_trained or name not in TRAINED
        for size in (sizes if "{K}" in _LABELS[name] else [1])
        for temperature in temperatures.get(name, [1.0])
    ]


def plan_draws(settings: Sequence[Setting], is_stepwise: bool) -> dict[Setting, Setting]:
    """For each setting, the run of the model that serves it. Only the stepwise policy needs another pool for a vote."""
    draws = {}
    for setting in settings:
        if setting.sampler in FROM_MYOPIC:
            sizes = [s.size for s in settings if s.sampler in FROM_MYOPIC and s.temperature == setting.temperature]
            draws[setting] = Setting("myopic", setting.temperature, max(sizes))
        elif setting.sampler == "particle_vote" and not is_stepwise:
            draws[setting] = setting._replace(sampler="particles")
        else:
            draws[setting] = setting
    return draws


def _vote(replies: Sequence[Reply], marks: Sequence[Mark]) -> int:
    """The reply whose answer has the most weight. Replies with no answer abstain, and the likelier one wins a tie."""
    totals: dict[str | None, float] = defaultdict(float)
    for reply, mark in zip(replies, marks, strict=True):
        totals[mark.answer] += reply.weight * (mark.answer is not None)
    return max(range(len(replies)), key=lambda i: (totals[marks[i].answer], replies[i].weight, replies[i].log_prob))


def decide(setting: Setting, replies: Sequence[Reply], marks: Sequence[Mark], seconds: float) -> Outcome:
    """`replies` are one question's part of a draw: independent samples, or the chosen reply and then any pool."""
    rows: float = replies[0].rows
    if setting.sampler == "myopic":
        count = len(replies)
        scores = [mark.score for mark in marks]
        rows = sum(reply.rows for reply in replies) / count
        return Outcome(replies[0], marks[0], sum(scores) / count, rows, seconds / count, [])
    if setting.sampler in FROM_MYOPIC:
        seconds *= setting.size / len(replies)
        used = slice(setting.size)
        rows = sum(reply.rows for reply in replies[used])
    else:
        used = slice(1, None) if setting.sampler == "particle_vote" else slice(1)
    replies = replies[used]
    marks = marks[used]
    if setting.sampler == "likeliest":
        chosen = max(range(len(replies)), key=lambda index: replies[index].log_prob)
    else:
        chosen = _vote(replies, marks)
    return Outcome(replies[chosen], marks[chosen], marks[chosen].score, rows, seconds, [mark.score for mark in marks])
