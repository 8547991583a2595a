"""Figures from saved results."""

import io
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from ..files import Json
from ..hub.card import show

GREY = "#555555"
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#00805e"
PURPLE = "#9a4f96"
_T = "long_horizon_temperature"
_DIRECTIONS = ((1, 1), (1, -1), (-1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
_DISTANCES = (4, 12, 22, 34, 48)  # points


class Label(NamedTuple):
    axes: Axes
    text: str
    x: float
    y: float
    colour: str


class _Series(NamedTuple):
    name: str
    points: list[Json]
    key: str  # the setting that varies
    style: str
    colour: str


def place_labels(figure: Figure, labels: Sequence[Label]) -> None:
    """Write each label at the nearest place that covers no other label or point. A far one gets a line to its point."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the places hold only for this layout
    pixels = figure.dpi / 72
    centres = [label.axes.transData.transform((label.x, label.y)) for label in labels]
    taken = [Bbox([centre, centre]).padded(3 * pixels) for centre in centres]
    for label, centre in zip(labels, centres, strict=True):
        text = label.axes.text(label.x, label.y, label.text, fontsize=9, color=label.colour, ha="center", va="center")
        half = np.array(text.get_window_extent().size) / 2
        places = [centre + np.array(way) * (half + far * pixels) for far, way in product(_DISTANCES, _DIRECTIONS)]
        boxes = [Bbox([place - half, place + half]) for place in places]
        inside = label.axes.bbox
        clashes = [box.count_overlaps(taken) + 2 * (2 - inside.count_contains(box.get_points())) for box in boxes]
        best = int(np.argmin(clashes))
        taken.append(boxes[best].padded(pixels))
        to_data = label.axes.transData.inverted()
        text.set_position(tuple(to_data.transform(places[best])))
        if best >= len(_DIRECTIONS):
            ends = to_data.transform([centre, np.clip(centre, boxes[best].min, boxes[best].max)])
            label.axes.plot(*ends.T, color=label.colour, linewidth=0.5, linestyle=":", scalex=False, scaley=False)


def _plot_points(axes: Axes, series: _Series, x: str, y: str) -> list[Label]:
    """Points with their intervals, and a label for each with its setting."""
    points = [point for point in series.points if point[x] and point[y]]
    if not points:
        return []
    xs, ys = ([point[name]["value"] for point in points] for name in (x, y))
    x_errors, y_errors = ([point[name]["high"] - point[name]["value"] for point in points] for name in (x, y))
    bars = axes.errorbar(
        xs, ys, y_errors, x_errors, series.style, color=series.colour, elinewidth=0.7, label=series.name
    )
    for lines in bars.lines[2]:
        lines.set_alpha(0.25)
    return [Label(axes, f"{p[series.key]:g}", x, y, series.colour) for p, x, y in zip(points, xs, ys, strict=True)]


def _over_temperatures(model: Json) -> dict[str, list[Json]]:
    """The model's rows and those of particles, by name, each with its T."""
    rows: dict[str, list[Json]] = {}
    for target in model["temperatures"]:
        for row in target["samplers"][1:]:
            rows.setdefault(row["name"], []).append({**row, _T: target[_T]})
    return rows


def _panels(count: int, size: tuple[float, float], stacked: bool) -> tuple[Figure, list[Axes]]:
    """Side by side, or for a narrow screen one above the other."""
    shape = (count, 1) if stacked else (1, count)
    figure = Figure(figsize=(size[0] * shape[1], size[1] * shape[0]), layout="constrained")
    return figure, list(figure.subplots(*shape))


def frontier(model: Json, stacked: bool = False) -> Figure:
    """The gain at each T, and the paper's Figure 5a: likelihood against repetition."""
    figure, (gains, *panels) = _panels(3, (4.2, 3.8 if stacked else 4.4), stacked)
    looks = zip(_over_temperatures(model).items(), ("^-", "D-", "v-"), (ORANGE, GREEN, PURPLE), strict=False)
    own = [_Series(name, points, _T, style, colour) for (name, points), style, colour in looks]
    gains.axhline(0, color=GREY, linewidth=1)
    for series in own:
        points = [point for point in series.points if point["gain"]]
        values, highs = (np.array([point["gain"][part] for point in points]) for part in ("value", "high"))
        gains.errorbar(
            [p[_T] for p in points], values, highs - values, fmt=series.style, color=series.colour, capsize=3
        )
    gains.set(xlabel="long horizon temperature", ylabel="gain over the best myopic one, nats")
    sweeps = [
        _Series("myopic temperature", model["myopic_sweep"], "myopic_temperature", "o-", GREY),
        _Series("top-p", model["top_p_sweep"], "top_p", "s--", BLUE),
    ]
    labels = []
    for axes, n in zip(panels, (1, 4), strict=True):
        for series in (*own, *sweeps):
            labels += _plot_points(axes, series, "log_likelihood", f"repetition_{n}")
        axes.set(xlabel="log-likelihood under p, nats a token", ylabel=f"repeated {n}-grams (less is higher up)")
        axes.invert_yaxis()
    columns = 2 if stacked else 5
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=columns, frameon=False)
    place_labels(figure, labels)
    return figure


def heat_map(model: Json, stacked: bool = False) -> Figure:
    """The paper's Figure 4: likelihood over both temperatures, and repetition beside it. Particles are on top."""
    cells = {(f"{cell['myopic_temperature']:g}", cell[_T]): cell for cell in model["heat_map"]}
    rows = sorted({row for row, _ in cells}, key=float)
    columns = sorted({column for _, column in cells})
    for name, points in _over_temperatures(model).items():
        if name != "model":
            rows.append(name.replace(", ", ",\n"))
            cells |= {(rows[-1], point[_T]): point for point in points}
    figure, both = _panels(2, (max(4.2 if stacked else 6, 1.3 + 1.05 * len(columns)), 1.2 + 0.45 * len(rows)), stacked)
    panels = {"log_likelihood": "log-likelihood under p, nats a token", "repetition_4": "repeated 4-grams"}
    for axes, (name, title) in zip(both, panels.items(), strict=True):
        estimates = [[cells[row, column][name] for column in columns] for row in rows]
        values = np.array([[estimate["value"] if estimate else np.nan for estimate in row] for row in estimates])
        axes.imshow(values, cmap="YlGnBu", origin="lower", aspect="auto", alpha=0.55)
        for row, column in np.ndindex(values.shape):
            axes.text(column, row, show(estimates[row][column]), ha="center", va="center", fontsize=9)
        axes.set_xticks(range(len(columns)), [f"{value:g}" for value in columns])
        axes.set_yticks(range(len(rows)), rows)
        axes.set(title=title, xlabel="long horizon temperature", ylabel="myopic temperature on top")
    return figure


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
