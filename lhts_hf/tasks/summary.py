"""From a run's outcomes to the figures of its result file."""

from collections.abc import Callable, Sequence
from math import comb

import numpy as np

from ..answers.texts import contains
from ..evaluation.intervals import Estimate, mean, ratio
from ..files import Json
from .intervals import difference, share
from .running import Run
from .samplers import FROM_MYOPIC, RIVALS, Outcome, Setting
from .task import Task

TASK_VERSION = 1


def _column(outcomes: Sequence[Outcome], read: Callable[[Outcome], float] = lambda o: o.score) -> np.ndarray:
    return np.array([read(outcome) for outcome in outcomes], dtype=float)


def _mean(column: np.ndarray) -> Estimate | None:
    return mean(column if len(column) > 1 else column.repeat(2))  # one question has a cost too


def pass_at(scores: Sequence[float], k: int) -> float:
    """The expected best score among k of these independent samples. For right or wrong that is the usual pass@k."""
    return sum(score * comb(rank, k - 1) for rank, score in enumerate(sorted(scores))) / comb(len(scores), k)


def _figures(outcomes: Sequence[Outcome], groups: np.ndarray) -> dict[str, Estimate | None]:
    return {
        "accuracy": share(_column(outcomes), groups),
        "pass_at_k": share(_column(outcomes, lambda o: max(o.candidates, default=o.score)), groups),
        "rows": _mean(_column(outcomes, lambda o: o.rows)),
        "seconds": _mean(_column(outcomes, lambda o: o.seconds)),
        "length": _mean(_column(outcomes, lambda o: o.reply.length)),
        "repetition_4": ratio(
            _column(outcomes, lambda o: o.reply.repeats), _column(outcomes, lambda o: max(0, o.reply.length - 3))
        ),
        "cut_off": share(_column(outcomes, lambda o: o.reply.cut_off), groups),
        "unanswered": share(_column(outcomes, lambda o: o.mark.answer is None), groups),
    }


def _described(setting: Setting) -> Json:
    return {"label": setting.label, "temperature": setting.temperature, "size": setting.size}


def _pass_curves(run: Run, groups: np.ndarray) -> list[Json]:
    """pass@k for every k up to K, once for each myopic temperature."""
    curves = {}
    for setting, outcomes in sorted(run.chosen.items(), key=lambda item: item[0].size):
        if setting.sampler in FROM_MYOPIC and setting.size > 1:
            scores = [[pass_at(outcome.candidates, k + 1) for outcome in outcomes] for k in range(setting.size)]
            curves[setting.temperature] = [share(np.array(column), groups) for column in scores]
    return [{"myopic_temperature": temperature, "pass_at": points} for temperature, points in sorted(curves.items())]


def _differences(scores: dict[str, np.ndarray], groups: np.ndarray, comparisons: int) -> Json:
    """Every pair. `clear` says whether the sign holds even though this many rows had the chance to stand out."""

    def compare(first: str, second: str) -> Json:
        strict = difference(scores[first], scores[second], groups, comparisons)
        return {**difference(scores[first], scores[second], groups), "clear": strict["low"] > 0 or strict["high"] < 0}

    return {first: {second: compare(first, second) for second in scores if second != first} for first in scores}


def _item(task: Task, run: Run, place: int, group: int) -> Json:
    question = task.questions[run.reported[place]]
    replies = {
        setting.sampler: {"text": found.reply.text, **found.mark._asdict(), "cut_off": found.reply.cut_off}
        for setting, found in ((setting, outcomes[place]) for setting, outcomes in run.chosen.items())
    }
    asked = {"index": run.reported[place], "group": group, "input": task.prompter.text(question)}
    return {**asked, "expected": question.answers, "replies": replies}


def summarise(task: Task, run: Run) -> Json:
    names = task.groups()

    def numbered(indices: list[int]) -> np.ndarray:
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(names[index], len(numbers)) for index in indices])

    groups = numbered(run.reported)
    by_sampler = {setting.sampler: _figures(outcomes, groups) for setting, outcomes in run.chosen.items()}
    scores = {setting.sampler: _column(outcomes) for setting, outcomes in run.chosen.items()}
    contenders = len(run.chosen if run.picking else run.chosen | run.tried)
    comparisons = max(1, contenders - 1)
    picking_groups = numbered(run.picking or run.reported)
    items = [_item(task, run, place, int(group)) for place, group in enumerate(groups)]
    near_misses = [
        reply["score"] == 0 and any(contains(reply["text"], answer) for answer in item["expected"])
        for item in (items if task.marker.name == "text" else [])
        for reply in item["replies"].values()
    ]
    return {
        "benchmark": "task",
        "task_version": TASK_VERSION,
        "size": len(run.reported),
        "num_groups": int(groups.max()) + 1,
        "num_picking": len(run.picking),
        "comparisons": comparisons,
        "marker": task.marker.name,
        "columns": dict(task.questions[0].columns),
        "near_misses": float(np.mean(near_misses or [0])),
        "samplers": {
            setting.sampler: {**_described(setting), "rival": rival if rival in scores else None}
            for setting, rival in ((setting, RIVALS.get(setting.sampler)) for setting in run.chosen)
        },
        "figures": {
            figure: {name: own[figure] for name, own in by_sampler.items()}
            for figure in next(iter(by_sampler.values()))
        },
        "differences": _differences(scores, groups, comparisons),
        "pass_curves": _pass_curves(run, groups),
        "tried": [
            {
                "sampler": setting.sampler,
                **_described(setting),
                "accuracy": share(_column(outcomes), picking_groups),
                "rows": _mean(_column(outcomes, lambda o: o.rows)),
                "chosen": setting in run.chosen,
            }
            for setting, outcomes in run.tried.items()
        ],
        "items": items,
    }
