"""Figures from saved results."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..files import Json
from ..hub.card import show


def _plot_points(axes: Axes, points: list[Json], x: str, y: str, key: str, **style: Any) -> None:
    """Points with their intervals, each labelled with its value of `key`."""
    points = [point for point in points if point[x] and point[y]]
    if not points:
        return
    xs, ys = ([point[name]["value"] for point in points] for name in (x, y))
    x_errors, y_errors = ([point[name]["high"] - point[name]["value"] for point in points] for name in (x, y))
    bars = axes.errorbar(xs, ys, y_errors, x_errors, elinewidth=0.7, markersize=6, **style)
    for lines in bars.lines[2]:
        lines.set_alpha(0.35)
    for point, place in zip(points, zip(xs, ys, strict=True), strict=True):
        offset = (-20, -12) if key == "myopic_temperature" else (5, 5)
        axes.annotate(f"{point[key]:g}", place, offset, textcoords="offset points", fontsize=8, color=style["color"])


def frontier(model: Json) -> Figure:
    """The paper's Figure 5a: likelihood against repetition."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    own = [cell for cell in model["heat_map"] if cell["myopic_temperature"] == 1]
    series = [
        (model["myopic_sweep"], "myopic_temperature", {"fmt": "o-", "color": "#555555", "label": "myopic temperature"}),
        (model["top_p_sweep"], "top_p", {"fmt": "s--", "color": "#0072b2", "label": "top-p"}),
        (own, "long_horizon_temperature", {"fmt": "^-", "color": "#d55e00", "label": "model at long horizon T"}),
    ]
    for axes, n in zip(figure.subplots(1, 2), (1, 4), strict=True):
        for points, key, style in series:
            _plot_points(axes, points, "log_likelihood", f"repetition_{n}", key, **style)
        axes.set(xlabel="log-likelihood under p, nats a token", ylabel=f"repeated {n}-grams (less is higher up)")
        axes.invert_yaxis()
        if axes.containers:
            axes.legend(fontsize=8, loc="lower left")
    return figure


def heat_map(model: Json) -> Figure:
    """The paper's Figure 4: likelihood over both temperatures, and repetition beside it."""
    cells = {(cell["myopic_temperature"], cell["long_horizon_temperature"]): cell for cell in model["heat_map"]}
    rows, columns = (sorted(set(values)) for values in zip(*cells, strict=True))
    figure = Figure(figsize=(max(10, 2.4 * len(columns)), 1.6 + 0.55 * len(rows)), layout="constrained")
    panels = {"log_likelihood": "log-likelihood under p, nats a token", "repetition_4": "repeated 4-grams"}
    for axes, (name, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        estimates = [[cells[row, column][name] for column in columns] for row in rows]
        values = np.array([[estimate["value"] if estimate else np.nan for estimate in row] for row in estimates])
        axes.imshow(values, cmap="YlGnBu", origin="lower", aspect="auto", alpha=0.55)
        for row, column in np.ndindex(values.shape):
            axes.text(column, row, show(estimates[row][column]), ha="center", va="center", fontsize=9)
        axes.set_xticks(range(len(columns)), [f"{value:g}" for value in columns])
        axes.set_yticks(range(len(rows)), [f"{value:g}" for value in rows])
        axes.set(title=title, xlabel="long horizon temperature", ylabel="myopic temperature on top")
    return figure


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
