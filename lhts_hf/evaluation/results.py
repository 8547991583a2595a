"""The results of an evaluation, and their JSON file."""

import json
from pathlib import Path
from typing import TypedDict

from ..core.intervals import Estimate
from ..files import Json, check_version, write_text

FORMAT_VERSION = 1
_KIND = "lhts-evaluation"


class TextFigures(TypedDict):
    """The figures that describe one sampler's text, as docs/evaluation.md defines them. An undefined one is None."""

    entropy: Estimate | None
    log_likelihood: Estimate | None
    repetition_1: Estimate | None
    repetition_4: Estimate | None
    distinct_2: Estimate | None
    distinct_outputs: Estimate | None
    length: Estimate | None
    stopped: Estimate | None


class SweepPoint(TextFigures, total=False):
    """The figures of one setting in a sweep, with the settings that the sweep varies."""

    long_horizon_temperature: float
    excess_repetition_4: Estimate | None  # The heat map has this.
    myopic_temperature: float
    top_p: float


class SamplerResult(TextFigures):
    """The figures of one sampler against one target."""

    name: str
    elbo: Estimate | None
    gain: Estimate | None
    gap_closed: Estimate | None
    excess_repetition_1: Estimate | None
    excess_repetition_4: Estimate | None
    samples: list[str]


class TargetResult(TypedDict):
    """All samplers at one T: the best myopic one, the model, and then any with particles."""

    long_horizon_temperature: float
    length_cost: float
    best_myopic_temperature: float
    log_z_bound: Estimate | None
    samplers: list[SamplerResult]


class ModelResult(TypedDict):
    """One entry of the file's `models`."""

    name: str
    trained_temperatures: list[float] | None
    horizon: int | None
    length_policy: str
    num_prompts: int
    max_new_tokens: int
    prompts: list[str]
    temperatures: list[TargetResult]
    myopic_sweep: list[SweepPoint]
    top_p_sweep: list[SweepPoint]
    heat_map: list[SweepPoint]


def new_results(settings: Json) -> Json:
    return {"format": _KIND, "format_version": FORMAT_VERSION, "settings": settings, "models": []}


def save_results(results: Json, path: Path) -> None:
    write_text(path, json.dumps(results, indent=1, allow_nan=False) + "\n")


def holds_results(path: Path, **settings: object) -> bool:
    """Return whether `path` is a file of results that were measured with these settings."""
    try:
        stored = load_results(path)["settings"]
    except (OSError, ValueError):
        return False
    return all(stored.get(name) == value for name, value in settings.items())


def load_results(path: Path) -> Json:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Give a file that `lhts evaluate` wrote.") from None
    if not isinstance(results, dict) or results.get("format") != _KIND:
        raise ValueError(f"{path} does not hold evaluation results. Give a file that `lhts evaluate` wrote.")
    check_version(results.get("format_version"), FORMAT_VERSION, path)
    return results
