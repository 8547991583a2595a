"""The tables and the plot of docs/results/accuracy.md, from a folder of replies that search_frontier.py has stored."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lhts_hf.answers.reading import RULES, read_answers
from lhts_hf.evaluation.metrics import repetition
from lhts_hf.files import Json
from lhts_hf.inference.replies import Reply, winner_of_vote
from lhts_hf.tasks.intervals import difference, share

GREEDY = "greedy"
BEAM = "beam search of 4"
PARTICLES = "4 particles at T = 0.25"
VOTE = "vote of 4 at 0.7"
SEARCH = "search of 4 at T = 0.3"
_SUM = re.compile(r"(?<![\d.,)] )(?<![-+*/=] )(?<![\d.,])(\d+) ([-+*/]) (\d+) = (-?\d+)(?![.,]?\d| [-+*/])")


def is_right(text: str, problem: Json) -> float:
    rule = RULES["number"]
    found = rule.read(text, ())
    return float(found is not None and any(rule.matches(found, rule.expect(own) or "") for own in problem["answers"]))


def has_false_sum(text: str) -> bool:
    """Whether `text` says something like "7 + 5 = 13"."""
    for first, sign, second, said in _SUM.findall(text):
        a, b = int(first), int(second)
        if abs({"+": a + b, "-": a - b, "*": a * b, "/": a / max(b, 1)}[sign] - int(said)) >= 1:
            return True
    return False


def by_vote(pool: list[Json], weigh: Callable[[Json], float]) -> Json:
    replies = [Reply(own["text"], own["tokens"], own["log_p"], "stop", own["text"], weight=weigh(own)) for own in pool]
    return pool[winner_of_vote(replies, read_answers([own["text"] for own in pool], "number"))]


# Other ways to take a reply from a pool, which has its heaviest first
PICKS: dict[str, Callable[[list[Json]], Json]] = {
    "the likeliest": lambda pool: max(pool, key=lambda own: own["log_p"]),
    "the likeliest for each token": lambda pool: max(pool, key=lambda own: own["log_p"] / len(own["tokens"])),
    "a vote by weight": lambda pool: by_vote(pool, lambda own: own["weight"]),
    "an even vote": lambda pool: by_vote(pool, lambda own: 1),
    "the heaviest with no false sum": lambda pool: min(pool, key=lambda own: has_false_sum(own["text"])),
}


def scores(problems: list[Json], label: str) -> np.ndarray:
    return np.array([is_right(problem["replies"][label]["text"], problem) for problem in problems])


def lead(own: np.ndarray, other: np.ndarray) -> str:
    found = difference(own, other, np.arange(len(own)))
    return f"{100 * found['value']:+.1f} ({100 * found['low']:+.1f} to {100 * found['high']:+.1f})"


def mean_of(problems: list[Json], label: str, measure: Callable[[Json], float]) -> float:
    return float(np.mean([measure(problem["replies"][label]) for problem in problems]))


def rows(problems: list[Json], label: str) -> float:
    return mean_of(problems, label, lambda reply: reply["rows"])


def print_table(problems: list[Json], seconds: dict[str, float]) -> None:
    """A row for each setting that all of `problems` have."""
    print(f"\n| {len(problems)} | accuracy | over greedy | over beam search | rows | seconds | length | rep-4 |")
    for label in sorted(_labels(problems), key=lambda label: rows(problems, label)):
        own = scores(problems, label)
        accuracy = share(own, np.arange(len(own)))
        cells = [
            label,
            f"{100 * accuracy['value']:.1f} ± {50 * (accuracy['high'] - accuracy['low']):.1f}",
            *("" if label == other else lead(own, scores(problems, other)) for other in (GREEDY, BEAM)),
            f"{rows(problems, label):.0f}",
            f"{seconds[label]:.2f}" if label in seconds else "",
            f"{mean_of(problems, label, lambda reply: len(reply['tokens'])):.0f}",
            f"{repetition([problem['replies'][label]['tokens'] for problem in problems], 4):.3f}",
        ]
        print(f"| {' | '.join(cells)} |")


def _with(problems: list[Json], label: str) -> list[Json]:
    return [problem for problem in problems if label in problem["replies"]]


def _labels(problems: list[Json]) -> list[str]:
    return [label for label in problems[0]["replies"] if all(label in problem["replies"] for problem in problems)]


def print_picks(problems: list[Json], label: str) -> None:
    pools = [(problem["replies"][label]["pool"], problem) for problem in problems]
    found = {name: [is_right(pick(pool)["text"], own) for pool, own in pools] for name, pick in PICKS.items()}
    found["any right one"] = [max(is_right(reply["text"], own) for reply in pool) for pool, own in pools]
    print(f"\n| From the pool of {label} | over its own pick | over beam search |")
    for name, own in found.items():
        print(f"| {name} | {' | '.join(lead(np.array(own), scores(problems, other)) for other in (label, BEAM))} |")


def plot(problems: list[Json], path: Path) -> None:
    """Each setting's lead over greedy decoding, against its rows."""
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    colors = {"search": "#d55e00", "beam": "#333333", "vote": "#0072b2", "particles": "#009e73", "": "#888888"}
    lines: dict[str, list[tuple[float, float]]] = {}
    for label in _labels(problems):
        found = difference(scores(problems, label), scores(problems, GREEDY), np.arange(len(problems)))
        x, y = rows(problems, label), 100 * found["value"]
        family = "beam" if label == GREEDY else next(name for name in ("beam", *colors) if name in label)
        margin = 0 if label == GREEDY else 50 * (found["high"] - found["low"])
        axes.errorbar(x, y, margin, fmt="o", color=colors[family], elinewidth=0.6)
        axes.annotate(label, (x, y), (5, -11), textcoords="offset points", fontsize=8, color=colors[family])
        lines.setdefault(family, []).append((x, y))
    for family, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), color=colors[family], linewidth=1)
    axes.margins(x=0.15)
    axes.set(xlabel="rows: next-token predictions a question", ylabel="points of accuracy over greedy decoding")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    problems = [problem for path in sorted(folder.glob("replies-*.json")) for problem in json.loads(path.read_bytes())]
    timed = folder / "seconds.json"
    seconds = json.loads(timed.read_bytes()) if timed.exists() else {}
    for part in filter(None, (_with(problems, label) for label in (GREEDY, PARTICLES, VOTE))):
        print_table(part, seconds)
    for source in ("mawps", "svamp"):
        print(f"\n{source}", end="")
        print_table([problem for problem in problems if problem["source"] == source], seconds)
    print_picks(problems, SEARCH)
    print_picks(problems, BEAM)
    plot(_with(problems, PARTICLES) or problems, folder / "frontier.png")


if __name__ == "__main__":
    main()
