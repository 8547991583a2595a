"""What a task's figures say, in plain words. See "The verdict" in docs/tasks.md."""

import math

from scipy.stats import norm

from ..files import Json
from .samplers import OURS, TRAINED

_WORTH_FINDING = 0.05  # the gain to plan for where no row leads
_WORTH_NOTING = 0.1  # a share of replies
_HOW = {
    "myopic": "--long_horizon_temperature 1 --myopic_temperature {temperature:g}",
    "particles": "--long_horizon_temperature {temperature:g} --num_particles {size} --length_policy {length_policy} "
    "--neutral_repeats {neutral_repeats}",
    "model": "--long_horizon_temperature {temperature:g}",
    "model_greedy": "--long_horizon_temperature {temperature:g} --myopic_temperature 0",
}


def percent(estimate: Json) -> str:
    return f"{100 * estimate['value']:.1f}% ({100 * estimate['low']:.1f} to {100 * estimate['high']:.1f})"


def points(estimate: Json, unit: str = "") -> str:
    return f"{100 * estimate['value']:+.1f}{unit} ({100 * estimate['low']:+.1f} to {100 * estimate['high']:+.1f})"


def baseline_of(results: Json) -> str:
    """Greedy, or the first sampler if that was not run."""
    return next(iter(results["samplers"]))


def _value(results: Json, figure: str, name: str) -> float:
    return results["figures"][figure][name]["value"]


def _label(results: Json, name: str) -> str:
    return results["samplers"][name]["label"]


def _beats(results: Json, first: str, second: str) -> bool:
    return first != second and (gap := results["differences"][first][second])["clear"] and gap["value"] > 0


def _against(results: Json, name: str, others: list[str]) -> str:
    parts = []
    for other in dict.fromkeys(other for other in others if other != name and other in results["samplers"]):
        gap = results["differences"][name][other]
        if gap["clear"]:
            reading = "a clear win" if gap["value"] > 0 else "a clear loss"
        else:
            reading = "within noise" if gap["low"] <= 0 <= gap["high"] else "which could be luck among so many rows"
        parts.append(f"Against {_label(results, other)}: {points(gap, ' points')}, {reading}.")
    return " ".join(parts)


def _cost(results: Json, name: str) -> str:
    base = baseline_of(results)
    rows, seconds = (_value(results, key, name) / max(_value(results, key, base), 1e-9) for key in ("rows", "seconds"))
    return f"It costs {rows:.1f} times the model rows of {_label(results, base)}, and took {seconds:.1f} times as long."


def questions_needed(results: Json, name: str, gain: float) -> int:
    """About how many reported questions would show a true `gain` over the baseline as clear, four times in five."""
    error = results["differences"][name][baseline_of(results)]["standard_error"]
    margins = norm.ppf(1 - 0.025 / results["comparisons"]) + norm.ppf(0.8)
    needed = max(results["size"] * (margins * error / gain) ** 2, 2 * results["size"], 20)
    return int(round(needed, 1 - int(math.log10(needed))))


def _undecided(results: Json, leader: str) -> list[str]:
    base = baseline_of(results)
    label = _label(results, base)
    if all(_beats(results, base, name) for name in results["samplers"] if name != base):
        return [f"Use {label}: it clearly beats every other sampler here."]
    lead = results["differences"][leader][base]
    opening = f"Nothing beats {label} by more than noise on these {results['size']} questions, so keep {label}."
    if lead["value"] > 0:
        needed = questions_needed(results, leader, lead["value"])
        return [
            opening,
            f"The highest score is that of {_label(results, leader)}, {points(lead, ' points')}. If that lead is real, "
            f"about {needed:,} questions would be needed to show it.",
        ]
    if lead["high"] < _WORTH_FINDING:
        return [opening, f"No other sampler scored higher. The nearest is at {points(lead, ' points')}."]
    needed = questions_needed(results, leader, _WORTH_FINDING)
    return [opening, f"No other sampler scored higher. About {needed:,} questions would be needed to show 5 points."]


def _warnings(results: Json) -> list[str]:
    names = list(results["samplers"])
    notes = []
    if results["near_misses"] > _WORTH_NOTING:
        notes.append(
            f"{results['near_misses']:.0%} of replies hold the answer among other words, and were marked wrong. "
            "To count them, use --marker contains."
        )
    elif max(_value(results, "pass_at_k", name) for name in names) == 0:
        notes.append("No reply was marked right. Read some on the page, and check --chat, --template and --marker.")
    for figure, problem in (
        ("cut_off", "were cut off, and marked as they stood. Raise --max_new_tokens"),
        ("unanswered", "gave no answer that could be read. Ask for a format with --template"),
    ):
        worst = max(names, key=lambda name: _value(results, figure, name))
        if (part := _value(results, figure, worst)) > _WORTH_NOTING:
            notes.append(f"With {_label(results, worst)}, {part:.0%} of replies {problem}.")
    if results["marker"] == "contains" and not results["settings"]["answer_pattern"]:
        notes.append("This marker favours long replies, and votes agree only on equal replies. Compare the lengths.")
    if results["tried"] and not results["num_picking"]:
        notes.append("Settings were picked on the reported questions, which flatters the samplers that had a choice.")
    return notes


def verdict(results: Json) -> Json:
    """`use` is the cheapest sampler that clearly beats the baseline and that none clearly beats, if there is one."""
    base = baseline_of(results)
    others = [name for name in results["samplers"] if name != base]
    others.sort(key=lambda name: (-_value(results, "accuracy", name), _value(results, "rows", name)))
    winners = [name for name in others if _beats(results, name, base)]
    unbeaten = [name for name in winners if not any(_beats(results, other, name) for other in winners)]
    use = min(unbeaten, key=lambda name: _value(results, "rows", name), default=None)
    if not others:
        lines = [f"Only {_label(results, base)} was run. It scores {percent(results['figures']['accuracy'][base])}."]
    elif use is None:
        lines = _undecided(results, others[0])
    else:
        lines = [
            f"Use {_label(results, use)}: it scores {percent(results['figures']['accuracy'][use])}.",
            f"{_against(results, use, [base, 'vote', 'beam'])} {_cost(results, use)}",
        ]
        if _value(results, "accuracy", others[0]) > _value(results, "accuracy", use):
            lines.append(
                f"The highest score is that of {_label(results, others[0])}. {_against(results, others[0], [use])}"
            )
        if use in _HOW:
            model = " on the base model" if use not in TRAINED and set(TRAINED) & set(results["samplers"]) else ""
            flags = _HOW[use].format_map(results["settings"] | results["samplers"][use])
            lines.append(f"To sample this way, run lhts generate{model} with {flags}.")
    ours = next((name for name in others if name in OURS), None)
    if ours is not None and use not in OURS:
        comparison = _against(results, ours, [base, "vote", "beam"])
        lines.append(f"The best LHTS row is {_label(results, ours)}. {comparison} {_cost(results, ours)}")
    return {"use": use, "lines": lines, "warnings": _warnings(results)}
