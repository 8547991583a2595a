"""Put the paper's two plots on a checkpoint's card, from the results of `lhts evaluate`, and print their figures."""

import argparse
import json
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from transformers import GenerationConfig

from lhts_hf.core.intervals import show
from lhts_hf.evaluation.plots import BLUE, GREEN, GREY, ORANGE, PURPLE
from lhts_hf.files import Json, write_text
from lhts_hf.hub.card import CARD_NAME, render_card
from lhts_hf.hub.saved_model import CARD_PLOTS, CONFIG
from lhts_hf.model.configuration import LHTSConfig

DESCRIPTION = "Likelihood over both temperatures, and likelihood against repetition beside myopic temperature"
Cells = dict[float, dict[float, Json]]  # by the long horizon temperature, and then by the myopic one


def plot_likelihood(axes: Axes, cells: Cells) -> None:
    """Draw the paper's Figure 4."""
    table = [[cell["log_likelihood"]["value"] for cell in row.values()] for row in cells.values()]
    axes.imshow(table, cmap="Blues", aspect="auto")
    dark = 0.4 * min(map(min, table)) + 0.6 * max(map(max, table))
    for y, row in enumerate(table):
        for x, value in enumerate(row):
            colour = "white" if value > dark else "black"
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour)
    myopic = next(iter(cells.values()))
    axes.set_xticks(range(len(myopic)), [f"{value:g}" for value in myopic])
    axes.set_yticks(range(len(cells)), [f"{value:g}" for value in cells])
    axes.set(xlabel="myopic temperature", ylabel="long horizon temperature, T", title="log p/token, nats")


def plot_repetition(axes: Axes, cells: Cells, sweep: dict[float, Json]) -> None:
    """Draw the paper's Figure 5a, with 95% intervals."""
    lines = {"myopic temperature alone": sweep} | {f"T = {value:g}, myopic on top": row for value, row in cells.items()}
    for (label, points), colour in zip(lines.items(), (GREY, ORANGE, PURPLE, BLUE, GREEN), strict=True):
        estimates = [[point[name] for point in points.values()] for name in ("log_likelihood", "repetition_4")]
        xs, ys = ([own["value"] for own in column] for column in estimates)
        x_errors, y_errors = ([own["high"] - own["value"] for own in column] for column in estimates)
        axes.errorbar(xs, ys, y_errors, x_errors, "o-", color=colour, markersize=3, elinewidth=0.5, label=label)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="log p/token, nats", ylabel="rep-4 (less is higher up)")
    axes.legend(frameon=False, fontsize=9)


def share_of_move(own: Json, myopic: Json, base: Json) -> str:
    """Say how far log p has moved from p's, as a share of myopic temperature's move.

    The interval takes the three samples as independent. They share their random numbers, so it is on the wide side.
    """
    moved, full, start = (figures["log_likelihood"] for figures in (own, myopic, base))
    span = full["value"] - start["value"]
    share = (moved["value"] - start["value"]) / span
    errors = (moved["standard_error"], share * full["standard_error"], (1 - share) * start["standard_error"])
    return f"{share:.0%} ± {196 * math.hypot(*errors) / abs(span):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="They need four long horizon temperatures, and a myopic one of 1.")
    parser.add_argument("checkpoint", type=Path)
    options = parser.parse_args()
    (results,) = json.loads(options.results.read_bytes())["models"]
    sweep = {point["myopic_temperature"]: point for point in results["myopic_sweep"]}
    cells: Cells = {}
    for cell in results["heat_map"]:
        cells.setdefault(cell["long_horizon_temperature"], {})[cell["myopic_temperature"]] = cell

    print(f"p has a log p of {show(sweep[1]['log_likelihood'])} a token.")
    for temperature, row in cells.items():
        likelihoods = " | ".join(show(own["log_likelihood"]) for own in (row[1], sweep[temperature]))
        excesses = " | ".join(show(cell["excess_repetition_4"], 3) for cell in reversed(row.values()))
        print(
            f"| {temperature:g} | {likelihoods} | {share_of_move(row[1], sweep[temperature], sweep[1])} | {excesses} |"
        )

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_likelihood(left, cells)
    plot_repetition(right, cells, sweep)
    folder = options.checkpoint
    figure.savefig(folder / CARD_PLOTS, dpi=100)
    config = json.loads((folder / CONFIG).read_bytes())
    config["card"]["plots"] = DESCRIPTION
    write_text(folder / CONFIG, json.dumps(config, indent=2, sort_keys=True) + "\n")
    write_text(folder / CARD_NAME, render_card(LHTSConfig.from_dict(config), GenerationConfig.from_pretrained(folder)))


if __name__ == "__main__":
    main()
