"""Latency against stock `generate`, and gain against cost for particles, best-of-K and beam search, on GPT-2.

The setting is T = 0.8, prompts of 11 tokens, 16 new tokens and no early stop. Run it on an idle machine.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from lhts_hf import LHTSForCausalLM
from lhts_hf.data.loading import iter_rows
from lhts_hf.evaluation.intervals import mean
from lhts_hf.inference.prompts import prompts_from_rows
from lhts_hf.inference.engine import Engine
from lhts_hf.inference.samples import ParticleSampler, Sampler, Samples
from lhts_hf.hub.card import show
from lhts_hf.hub.tokenizers_by_name import own_tokenizer
from lhts_hf.lm.frozen_linear import FrozenLinear

T, NEW_TOKENS = 0.8, 16
LENGTH = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 50256}


def latencies(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median ratio to the first call, timed in turns so that drift affects all alike."""
    times = np.zeros((rounds, len(calls)))
    for turn, (column, call) in product(range(rounds), enumerate(calls.values())):
        start = time.perf_counter()
        call()
        times[turn, column] = time.perf_counter() - start
    return dict(zip(calls, np.median(times / times[:, :1], 0).tolist(), strict=True))


def time_calls(model: Any, release: Any, prompt: torch.Tensor, sizes: list[int], rounds: int) -> dict[str, float]:
    stock = partial(model.language_model.generate, prompt, attention_mask=torch.ones_like(prompt), **LENGTH)
    sample = partial(stock, do_sample=True, temperature=T, top_k=0)
    own, trained = (partial(m.generate, prompt, long_horizon_temperature=T, **LENGTH) for m in (model, release))
    headline = {"stock": sample, "no particles": own, "8 particles": partial(own, num_particles=8)}
    headline |= {"release": trained, "release, 8 particles": partial(trained, num_particles=8)}
    latencies(headline, 1)  # warms up the kernels
    curves: dict[str, Callable[[], Any]] = {"stock": sample}
    for size in sizes:
        curves[f"particles {size}"] = partial(own, num_particles=size)
        curves[f"best of {size}"] = partial(sample, num_return_sequences=size)
        curves[f"beams {size}"] = partial(stock, num_beams=size, do_sample=False)
    return latencies(headline, rounds) | latencies(curves, 2)


@torch.no_grad()
def measure_gains(model: Any, prompts: list[list[int]], sizes: list[int]) -> dict[str, dict[str, Any]]:
    """Gains over myopic T in the tempered ELBO and in log-likelihood, paired by prompt.

    Beam search is one output, so its ELBO is log p / T. Best-of-K gives an output at most K times its myopic
    probability, so KL(best-of-K || m) <= log K - (K - 1) / K, which bounds its ELBO below, as log Z-hat does for
    particles.
    """
    experiment, count = Experiment(model, prompts, NEW_TOKENS, [], 128), len(prompts)
    pool = experiment.draw(Sampler(None, T), max(sizes))
    log_p, log_s = (np.reshape(values, (count, -1)) for values in (pool.log_probs, pool.elbo(T, 0)))
    found = {}
    for size in sizes:
        particles = experiment.draw_particles(T, size, myopic=True)
        found[f"particles {size}"] = particles.elbo(T, 0), np.array(particles.log_probs)
        groups = [values[:, : values.shape[1] // size * size].reshape(count, -1, size) for values in (log_s, log_p)]
        best = [np.take_along_axis(values, groups[1].argmax(2)[..., None], 2).mean((1, 2)) for values in groups]
        found[f"best of {size}"] = best[0] - np.log(size) + (size - 1) / size, best[1]
        if size in (1, 4, 16, 64):
            beams = np.concatenate([beam_log_probs(model, part, size) for part in torch.tensor(prompts).split(8)])
            found[f"beams {size}"] = beams / T, beams
    return {
        name: {"elbo": mean(elbo - log_s.mean(1)), "log_likelihood": mean(likelihood - log_p.mean(1))}
        for name, (elbo, likelihood) in found.items()
    }


def beam_log_probs(model: Any, prompts: torch.Tensor, size: int) -> np.ndarray:
    with FrozenLinear():
        ids = model.language_model.generate(prompts, attention_mask=torch.ones_like(prompts), num_beams=size, **LENGTH)
        log_probs = model.language_model(ids[:, :-1], logits_to_keep=NEW_TOKENS).logits.log_softmax(-1)
    return log_probs.gather(2, ids[:, -NEW_TOKENS:, None]).sum((1, 2)).numpy()


def plot(costs: dict[str, float], gains: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    titles = {"elbo": "closer to the target (tempered ELBO)", "log_likelihood": "likelier (log p of the output)"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method, color in (("particles", "#d55e00"), ("best of", "#0072b2"), ("beams", "#555555")):
            points = {name: gains[name][measure] for name in gains if name.startswith(method)}
            xs, ys = [costs[name] for name in points], [point["value"] for point in points.values()]
            errors = [point["high"] - point["value"] for point in points.values()]
            axes.errorbar(xs, ys, errors, fmt="o-", color=color, label=method, elinewidth=0.7, markersize=4)
            for name, x, y in zip(points, xs, ys, strict=True):
                axes.annotate(name.split()[-1], (x, y), (4, 4), textcoords="offset points", fontsize=8, color=color)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(title=title, xlabel="latency, as a multiple of one stock sample", ylabel="nats over myopic 0.8")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="A file of texts, such as WebText.")
    parser.add_argument("--num_prompts", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=Path("outputs/particles"))
    options, sizes = parser.parse_args(), [1, 2, 4, 8, 16, 32, 64]
    warnings.filterwarnings("ignore", "This model is untrained")
    model = LHTSForCausalLM.from_base("openai-community/gpt2")
    model.config.length_policy = "exact"
    release = LHTSForCausalLM.from_pretrained(Path(__file__).parents[1] / "model_cards/lhts-gpt2")
    rows = iter_rows(options.prompts)
    prompts = prompts_from_rows(model, own_tokenizer(model), rows, options.num_prompts, 11, NEW_TOKENS)
    costs = time_calls(model, release, torch.tensor(prompts[:1]), sizes, options.rounds)
    print("\n".join(f"{name}: {cost:.2f} times the latency" for name, cost in costs.items()), flush=True)
    gains = measure_gains(model, prompts, sizes)
    for name, gain in gains.items():
        print(f"{name}: ELBO {show(gain['elbo'])}, log-likelihood {show(gain['log_likelihood'])}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.with_suffix(".json").write_text(json.dumps({"latency": costs, "gain": gains}, indent=1))
    plot(costs, gains, options.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
