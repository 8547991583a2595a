"""The paper's Figure 4 for character models, and a test of its claim.

The claim is that some setting of both temperatures is likelier and more diverse than myopic temperature 0.1 alone.
The paper's setting is tried, and so are the grid's best in each figure, among the cells that win on the other. All are
then measured on fresh samples.
"""

import argparse
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lhts_hf import LHTSForCausalLM
from lhts_hf.evaluation.samples import Sampler
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.evaluation.summaries import distinct_interval, text_figures
from lhts_hf.hub.card import show
from lhts_hf.hub.tokenizers_by_name import own_tokenizer

LONG_HORIZON = (0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
MYOPIC = (0.1, 0.3, 0.5, 0.7, 1.0)
SWEEP = (0.03, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)
TITLES = {"log_likelihood": "log p, nats a character", "distinct": "distinct 16-grams across samples"}


def measure(model: Any, sampler: Sampler, count: int, seed: int) -> dict[str, Any]:
    prompts = [model.config.empty_prompt] * count
    draws = Engine(model, model.config.context_length - 1, [], 128, seed).sample(prompts, sampler)
    figures = {**text_figures(draws, count), "distinct": distinct_interval(draws.tokens, count, 16)}
    return {**figures, "tokens": draws.tokens[:3]}


def value(result: dict[str, Any], key: str) -> float:
    return result[key]["value"]


def plot(grids: dict[str, dict[Sampler, Any]], sweep: dict[float, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 3.3 * len(grids)), layout="constrained")
    for row, (name, grid) in zip(figure.subplots(len(grids), 3, squeeze=False), grids.items(), strict=True):
        for axes, (key, title) in zip(row, TITLES.items(), strict=False):
            values = np.array([[value(grid[Sampler(T, t)], key) for T in LONG_HORIZON] for t in MYOPIC])
            ends = (-1.6, -0.6) if key == "log_likelihood" else (0, 1)
            axes.imshow(
                values.clip(*ends), "YlGnBu", vmin=ends[0], vmax=ends[1], origin="lower", aspect="auto", alpha=0.6
            )
            for y, x in np.ndindex(values.shape):
                axes.text(x, y, f"{values[y, x]:.2f}", ha="center", va="center", fontsize=9)
            axes.set_xticks(range(len(LONG_HORIZON)), map(str, LONG_HORIZON))
            axes.set_yticks(range(len(MYOPIC)), map(str, MYOPIC))
            axes.set(title=f"{name}: {title}", xlabel="long horizon temperature", ylabel="myopic temperature on top")
        for results, style, label in ((sweep, "o-", "myopic alone"), (grid, "^", "both temperatures")):
            points = np.array([[value(result, key) for key in TITLES] for result in results.values()])
            row[2].plot(*points.T, style, color="#555555" if results is sweep else "#d55e00", label=label, markersize=4)
        row[2].set(xlabel=TITLES["log_likelihood"], ylabel=TITLES["distinct"], xlim=(-1.7, None))
        row[2].legend(loc="lower left")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="Checkpoints with one reference.")
    parser.add_argument("--samples", type=int, default=64, help="For each cell. The test takes four times as many.")
    parser.add_argument("--output", type=Path, default=Path("outputs/both_temperatures.png"))
    options = parser.parse_args()
    models = {path.name: LHTSForCausalLM.from_pretrained(path) for path in options.models}
    first = next(iter(models.values()))
    cells = [Sampler(*cell) for cell in product(LONG_HORIZON, MYOPIC)]
    sweep = {t: measure(first, Sampler(None, t), options.samples, 0) for t in SWEEP}
    grids = {name: {cell: measure(m, cell, options.samples, 0) for cell in cells} for name, m in models.items()}
    plot(grids, sweep, options.output)
    trials = [("p", first, Sampler(None, t)) for t in (0.1, 0.2, 0.3)]
    for name, grid in grids.items():
        chosen = [Sampler(0.1, 0.3)]
        for best, other in permutations(TITLES):
            winners = {c: value(r, best) for c, r in grid.items() if value(r, other) > value(sweep[0.1], other)}
            chosen += sorted(winners, key=winners.__getitem__)[-1:]
        trials += [(name, models[name], cell) for cell in dict.fromkeys(chosen)]
    for name, model, sampler in trials:
        result = measure(model, sampler, 4 * options.samples, 1)
        figures = " | ".join(show(result[key], 3) for key in ("log_likelihood", "distinct", "entropy", "repetition_4"))
        print(f"| {name} | {sampler.long_horizon_temperature or ''} | {sampler.myopic_temperature} | {figures} |")
        if tokenizer := own_tokenizer(model):
            print(*tokenizer.batch_decode(result["tokens"]), sep="\n")


if __name__ == "__main__":
    main()
