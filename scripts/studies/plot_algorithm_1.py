"""The tables and the picture of the folder that algorithm_1.py fills."""

import argparse
import json
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lhts_hf.core.intervals import show
from lhts_hf.files import Json

COLORS = {"paper": "#0072b2", "default": "#d55e00", "myopic": "#555555", "far-apart": "#009e73"}
LABELS = {"paper": "Algorithm 1", "default": "our default"}
TEXT = {"log_likelihood": 3, "distinct_8": 2, "repetition_4": 3}  # with their digits
LEGEND_ABOVE: Json = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2, "fontsize": 8, "frameon": False}


def gain(at: Json, temperature: str, myopic: Json) -> Json:
    """The tempered ELBO over that of the best myopic temperature. The two have independent samples."""
    key = f"elbo {temperature}"
    own = at[temperature][key]
    best = max((figures[key] for figures in myopic["sweep"].values()), key=lambda elbo: elbo["value"])
    value = own["value"] - best["value"]
    return {"value": value, "high": value + 1.96 * math.hypot(own["standard_error"], best["standard_error"])}


def text_cells(figures: Json) -> str:
    return " | ".join(show(figures[name], digits) for name, digits in TEXT.items())


def plot_gains(axes: Axes, results: dict[str, Json], myopic: Json) -> None:
    for method, label in LABELS.items():
        own = [result for name, result in results.items() if name.startswith(f"{method}-")]
        own.sort(key=lambda result: result["run"]["batch"])
        batches = [result["run"]["batch"] for result in own]
        gains = [gain(result["at"], "0.9", myopic) for result in own]
        margins = [estimate["high"] - estimate["value"] for estimate in gains]
        values = [estimate["value"] for estimate in gains]
        axes.errorbar(batches, values, margins, fmt="o-", color=COLORS[method], markersize=4, label=label)
    axes.axhline(0, color=COLORS["myopic"], linewidth=1, label="best myopic temperature")
    axes.set(xscale="log", xlabel="batch size", ylabel="gain at T = 0.9, nats")
    axes.set_xticks(batches, map(str, batches))
    axes.minorticks_off()
    axes.legend(**LEGEND_ABOVE)


def plot_extrapolation(axes: Axes, grids: dict[str, Json]) -> None:
    for method, grid in grids.items():
        cells = [cell for cell in grid if cell.endswith(" 1.0")]
        likelihoods = [grid[cell]["log_likelihood"]["value"] for cell in cells]
        temperatures = [float(cell.split()[0]) for cell in cells]
        label = "Algorithm 1 for 0.7 and 1.1" if method == "far-apart" else None
        axes.plot(temperatures, likelihoods, "o-", color=COLORS[method], markersize=4, label=label)
    axes.axvspan(0.9, 1.1, color="#eeeeee", label="the others' range")
    axes.set(xlabel="long horizon temperature", ylabel="log p, nats a character")
    axes.legend(**LEGEND_ABOVE)


def plot_variety(axes: Axes, grids: dict[str, Json], myopic: Json) -> None:
    for method, grid in {"myopic": myopic["grid"], **grids}.items():
        columns = ([own[name]["value"] for own in grid.values()] for name in ("log_likelihood", "distinct_8"))
        axes.plot(*columns, "o-" if method == "myopic" else "o", color=COLORS[method], markersize=3)
    axes.set(xlabel="log p, nats a character", ylabel="distinct 8-grams", title="with myopic temperature on top")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("outputs/algorithm_1"))
    folder = parser.parse_args().folder
    results = {path.stem: json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))}
    myopic = results.pop("myopic")
    print("| | gain at 0.7 | at 0.9 | at 1.1 | log p at 0.9 | distinct | rep-4 | log p at 1.1 |")
    for name, result in results.items():
        at = result["at"]
        gains = " | ".join(show(gain(at, value, myopic), 3) if value in at else "" for value in ("0.7", "0.9", "1.1"))
        print(f"| {name} | {gains} | {text_cells(at['0.9'])} | {show(at.get('1.1', {}).get('log_likelihood'), 3)} |")
    for temperature, figures in myopic["sweep"].items():
        print(f"| myopic {temperature} | ELBO at 0.9 {show(figures['elbo 0.9'], 3)} | {text_cells(figures)} |")
    print("\n| | T and myopic temperature | log p | distinct | rep-4 |")
    for name, result in {"myopic": myopic, **results}.items():
        for cell, figures in result.get("grid", {}).items():
            print(f"| {name} | {cell} | {text_cells(figures)} |")

    figure = Figure(figsize=(11, 3.3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    grids = {method: results[f"{method}-512"]["grid"] for method in LABELS}
    grids["far-apart"] = results["far-apart"]["grid"]
    plot_gains(left, results, myopic)
    plot_extrapolation(middle, grids)
    plot_variety(right, grids, myopic)
    figure.savefig(folder / "algorithm_1.png", dpi=100)


if __name__ == "__main__":
    main()
