"""The gain over myopic temperature 0.5 against training time, for a chat model's checkpoints, beside particles.

Every sampler is measured against one target, with the length cost of the last of --checkpoints. Results are kept in
the output folder as they come.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from keeping import once
from matplotlib.figure import Figure

from lhts_hf import LHTSForCausalLM
from lhts_hf.cli.machine import load_for_inference
from lhts_hf.data.loading import iter_rows
from lhts_hf.evaluation.intervals import Estimate, mean
from lhts_hf.evaluation.samples import ParticleSampler, Sampler
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.evaluation.summaries import text_figures
from lhts_hf.files import Json
from lhts_hf.hub.card import show
from lhts_hf.inference.prompts import prompts_from_rows

T = 0.5
NEW_TOKENS = 32
PARTICLE_PROMPTS = 96


def measure(model: LHTSForCausalLM, prompts: list[list[int]], sampler: Sampler | ParticleSampler, cost: float) -> Json:
    samples = Engine(model, NEW_TOKENS, model.end_token_ids, 96).sample(prompts, sampler)
    return {"elbo": samples.elbo(T, cost).tolist(), **text_figures(samples, len(prompts))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="Held-out chat rows.")
    parser.add_argument("--checkpoints", type=Path, nargs="+", required=True, help="Of one run, in order.")
    parser.add_argument("--others", type=Path, nargs="*", default=[], help="Models from other recipes.")
    parser.add_argument("--num_prompts", type=int, default=160)
    parser.add_argument("--output", type=Path, default=Path("outputs/training_curve"))
    options = parser.parse_args()
    last, tokenizer = load_for_inference(str(options.checkpoints[-1]), None)
    prompts = prompts_from_rows(last, tokenizer, iter_rows(options.prompts), options.num_prompts, None, NEW_TOKENS)
    cost = Engine(last, NEW_TOKENS, []).elbo_length_cost(prompts, T)
    baseline = once(options.output / "myopic.json", partial(measure, last, prompts, Sampler(None, T), cost))

    def report(name: str, found: Json) -> Estimate:
        gain = mean(np.subtract(found["elbo"], baseline["elbo"][: len(found["elbo"])]))
        assert gain is not None
        cells = [show(gain), show(found["log_likelihood"]), show(found["repetition_4"], 3), show(found["length"], 1)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        return gain

    report(f"myopic {T}", baseline)
    for lower in (0.45, 0.4, 0.35):
        found = once(
            options.output / f"myopic {lower}.json", partial(measure, last, prompts, Sampler(None, lower), cost)
        )
        report(f"myopic {lower}", found)
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    for size in (2, 4, 8):
        sampler = ParticleSampler(T, size, cost, steered=False)
        found = once(options.output / f"{size}.json", partial(measure, last, prompts[:PARTICLE_PROMPTS], sampler, cost))
        level = report(f"{size} particles", found)["value"]
        axes.axhline(level, color="#555555", linestyle=":", linewidth=0.8)
        axes.annotate(f"{size} particles, untrained", (1, level), (0, 3), textcoords="offset points", fontsize=8)
    steered = partial(measure, last, prompts[:PARTICLE_PROMPTS], ParticleSampler(T, 4, cost), cost)
    report("4 particles, steered by the last checkpoint", once(options.output / "4 steered.json", steered))
    for folders, style in ((options.others, "s"), (options.checkpoints, "o-")):
        points = []
        for folder in folders:
            model = load_for_inference(str(folder), None)[0]
            run = (model.config.card or {})["training"]
            name = f"{run['sample_source']} samples, horizon {model.config.horizon}"
            found = once(
                options.output / f"{name} {run['steps']}.json", partial(measure, model, prompts, Sampler(T), cost)
            )
            gain = report(f"{name}: {run['seconds'] / 60:.0f} minutes, {run['tokens']:,} tokens", found)
            points.append((run["seconds"] / 60, gain["value"], gain["high"] - gain["value"]))
        if points:
            minutes, gains, margins = zip(*points, strict=True)
            axes.errorbar(minutes, gains, margins, fmt=style, elinewidth=0.7, label=name)
    axes.set(xlabel="minutes of training, sampling included", ylabel=f"nats over myopic {T} in 32 tokens", xlim=0)
    axes.legend(loc="lower right", fontsize=8)
    figure.savefig(options.output / "training_curve.png", dpi=110)


if __name__ == "__main__":
    main()
