"""A task's figures as plots."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..evaluation.plots import BLUE, GREEN, GREY, ORANGE, Label, place_labels
from ..files import Json
from .samplers import OURS

_SIZE = (5.2, 4.0)


def _points(axes: Axes, xs: Sequence[float], estimates: Sequence[Json], style: str, colour: str, label: str) -> None:
    values = [estimate["value"] for estimate in estimates]
    axes.vlines(xs, [e["low"] for e in estimates], [e["high"] for e in estimates], colour, linewidth=1, alpha=0.35)
    axes.plot(xs, values, style, color=colour, label=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def accuracy_against_cost(results: Json) -> Figure:
    figure = Figure(figsize=_SIZE, layout="constrained")
    axes = figure.subplots()
    costs = {name: estimate["value"] for name, estimate in results["figures"]["rows"].items()}
    accuracy = results["figures"]["accuracy"]
    labels = []
    for is_ours, style, colour, title in ((False, "o", GREY, "usual samplers"), (True, "^", ORANGE, "LHTS")):
        if names := [name for name in costs if (name in OURS) == is_ours]:
            _points(axes, [costs[name] for name in names], [accuracy[name] for name in names], style, colour, title)
            labels += [Label(axes, name, costs[name], accuracy[name]["value"], colour) for name in names]
    axes.set(xlabel="model rows for a question", ylabel="accuracy", xlim=(0, 1.25 * max(costs.values())))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    place_labels(figure, labels)
    return figure


def pass_at_k(results: Json) -> Figure | None:
    pool = results["samplers"].get("particle_vote")
    if not results["pass_curves"] and not pool:
        return None
    figure = Figure(figsize=_SIZE, layout="constrained")
    axes = figure.subplots()
    for curve, colour in zip(results["pass_curves"], (GREY, BLUE, GREEN), strict=False):
        title = f"myopic temperature {curve['myopic_temperature']:g}"
        _points(axes, range(1, len(curve["pass_at"]) + 1), curve["pass_at"], "o-", colour, title)
    if pool:
        reached = results["figures"]["pass_at_k"]["particle_vote"]
        _points(axes, [pool["size"]], [reached], "^", ORANGE, "pool of particles")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="replies, k", ylabel="pass@k: at least one is right")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure
