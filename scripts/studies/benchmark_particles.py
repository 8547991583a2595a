"""Distinct particles beside resampling SMC, beam search and best-of-K, at T = 0.5. Run it in a clone.

The resampling SMC is this project's own, read from commit 615e58b. `gain` and `chat` measure outputs, and keep their
results as they come. `latency` and `scaling` measure time, and need an idle machine. `plot` draws `gain` and `latency`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from keeping import once
from matplotlib.figure import Figure
from timing import latencies, seconds
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from lhts_hf import LHTSForCausalLM
from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.data.loading import iter_rows
from lhts_hf.evaluation.intervals import Estimate, jackknife, mean, ratio
from lhts_hf.evaluation.samples import ParticleSampler, Sampler, Samples
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.evaluation.summaries import excess_repetition, text_columns, text_figures
from lhts_hf.files import Json, write_text
from lhts_hf.hub.card import show
from lhts_hf.hub.tokenizers_by_name import own_tokenizer
from lhts_hf.inference.prompts import prompts_from_rows
from lhts_hf.lm.model_prefix import pad_left
from lhts_hf.lm.particles_length import interpolate_costs

ROOT = Path(__file__).parents[2]
GPT2 = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T = 0.5
NEW_TOKENS = 16
SIZES = (1, 2, 4, 8, 16, 32)
CURVE_PROMPTS = 24
FIXED: Json = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 50256}
METHODS = {"distinct": "#d55e00", "resampling": "#cc79a7", "best of": "#0072b2", "beams": "#555555"}


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


@cache
def old_code() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    subprocess.run(["tar", "-x", "-C", folder.name], input=git("archive", "615e58b:lhts_hf", "lm"), check=True)
    sys.path.append(folder.name)
    return folder


def resampling(model: LHTSForCausalLM) -> Any:
    """The same network, wrapped by the code of 615e58b."""
    old_code()
    old = import_module("lm.modeling").LHTSForCausalLM.from_base(model.language_model)
    old.config.length_policy = model.config.length_policy
    return old


def gpt2() -> LHTSForCausalLM:
    model = LHTSForCausalLM.from_base(GPT2)
    model.config.length_policy = "exact"
    return model


def read_prompts(model: LHTSForCausalLM, path: str, count: int, length: int | None) -> list[list[int]]:
    return prompts_from_rows(model, own_tokenizer(model), iter_rows(path), count, length, 128)


def gain(options: argparse.Namespace) -> None:
    """Gains over myopic T in the tempered ELBO and in log-likelihood, paired by prompt.

    Beam search is one output, so its ELBO is log p / T. Best-of-K gives an output at most K times its myopic
    probability, so KL(best-of-K || m) <= log K - (K - 1) / K. That bounds its ELBO below, as log Z-hat does for SMC.
    """
    model = gpt2()
    prompts = read_prompts(model, options.prompts, options.num_prompts or 192, 11)
    few = prompts[:CURVE_PROMPTS]
    engine = Engine(model, NEW_TOKENS, [], 128)

    def myopic(prompts: list[list[int]], copies: int) -> Json:
        samples = engine.sample(prompts, Sampler(None, T), copies)
        return {"elbo": samples.elbo(T, 0).tolist(), "log_p": samples.log_probs}

    def smc(sampler: Any, prompts: list[list[int]], size: int) -> Json:
        settings = {"long_horizon_temperature": T, "num_particles": size, "return_dict_in_generate": True, **FIXED}
        outputs = [sampler.generate(ids, **settings) for ids in torch.tensor(prompts).split(128 // size)]
        return {
            key: torch.cat([o[name] for o in outputs]).tolist()
            for key, name in (("elbo", "log_normalizer"), ("log_p", "log_probs"))
        }

    def beams(size: int) -> Json:
        search = partial(model.language_model.generate, num_beams=size, **FIXED)
        with model.reference().fast_products():
            outputs = [search(ids, attention_mask=torch.ones_like(ids)) for ids in torch.tensor(few).split(128 // size)]
        log_p = engine.score(few, torch.cat(outputs)[:, -NEW_TOKENS:].tolist())
        return {"elbo": [value / T for value in log_p], "log_p": log_p}

    samplers = {"distinct": model, "resampling": resampling(model)}
    eight = {
        name: once(options.output / f"{name} 8, all.json", partial(smc, s, prompts, 8)) for name, s in samplers.items()
    }
    base = once(options.output / "myopic, all.json", partial(myopic, prompts, 1))
    for name, found in eight.items():
        print(f"{name} 8, {len(prompts)} prompts: gain {show(mean(np.subtract(found['elbo'], base['elbo'])))}")
    print(f"distinct less resampling: {show(mean(np.subtract(*(found['elbo'] for found in eight.values()))))}")

    pool = once(options.output / "myopic.json", partial(myopic, few, max(SIZES)))
    log_s, log_p = (np.reshape(pool[key], (len(few), -1)) for key in ("elbo", "log_p"))
    results = {}
    for size in SIZES:
        for name, sampler in samplers.items():
            results[f"{name} {size}"] = once(options.output / f"{name} {size}.json", partial(smc, sampler, few, size))
        results[f"beams {size}"] = once(options.output / f"beams {size}.json", partial(beams, size))
        groups = [values.reshape(len(few), -1, size) for values in (log_s, log_p)]
        best = [np.take_along_axis(values, groups[1].argmax(2)[..., None], 2).mean((1, 2)) for values in groups]
        results[f"best of {size}"] = {"elbo": best[0] - np.log(size) + (size - 1) / size, "log_p": best[1]}
    gains = {
        name: {"elbo": mean(found["elbo"] - log_s.mean(1)), "log_p": mean(found["log_p"] - log_p.mean(1))}
        for name, found in results.items()
    }
    for name, found in gains.items():
        print(f"{name}: ELBO {show(found['elbo'])}, log p {show(found['log_p'])}")
    write_text(options.output / "gain.json", json.dumps(gains))


def gpt2_calls(
    model: LHTSForCausalLM, prompts: Tensor, sizes: tuple[int, ...], **length: Any
) -> dict[str, Callable[[int], object]]:
    """One call for each method, on the prompt of the round."""

    def call(sampler: Any, **settings: Any) -> Callable[[int], object]:
        mask = torch.ones_like(prompts[:1])
        return lambda turn: sampler.generate(prompts[turn, None], attention_mask=mask, **FIXED | length | settings)

    sample = partial(call, model.language_model, do_sample=True, temperature=T, top_k=0)
    calls = {"stock": sample()}
    for size in sizes:
        calls[f"distinct {size}"] = call(model, long_horizon_temperature=T, num_particles=size)
        calls[f"resampling {size}"] = call(resampling(model), long_horizon_temperature=T, num_particles=size)
        calls[f"best of {size}"] = sample(num_return_sequences=size)
        calls[f"beams {size}"] = call(model.language_model, num_beams=size)
    return calls


def chat_release_latency() -> Estimate | None:
    release = LHTSForCausalLM.from_pretrained(ROOT / "model_cards/lhts-smollm2-135m-instruct", dtype="float32")
    stock = LHTSForCausalLM.from_base(CHAT_MODEL, dtype="float32").language_model
    chat_row = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    ids = torch.tensor(prompts_from_rows(release, own_tokenizer(release), [chat_row], 1, None, 32))
    same: Json = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 32, "eos_token_id": None}
    calls = {
        "stock": lambda turn: stock.generate(ids, do_sample=True, temperature=T, top_k=0, **same),
        "release": lambda turn: release.generate(ids, long_horizon_temperature=T, **same),
    }
    return latencies(calls, 12)["release"]


def latency(options: argparse.Namespace) -> None:
    model = gpt2()
    prompts = torch.tensor(read_prompts(model, options.prompts, 13, 11))
    calls = gpt2_calls(model, prompts, SIZES)
    headline = {name: calls[name] for name in ("stock", "distinct 8", "resampling 8")}
    release = LHTSForCausalLM.from_pretrained(ROOT / "model_cards/lhts-gpt2")

    def own(sampler: LHTSForCausalLM, size: int | None, turn: int) -> object:
        return sampler.generate(prompts[turn, None], long_horizon_temperature=0.8, num_particles=size, **FIXED)

    for name, sampler, size in (("untrained", model, None), ("lhts-gpt2", release, None), ("lhts-gpt2, 8", release, 8)):
        headline[name] = partial(own, sampler, size)
    costs = latencies(headline, 12) | {"the chat release": chat_release_latency()}
    print("\n".join(f"{name}: {show(cost)} times stock latency" for name, cost in costs.items()), flush=True)
    write_text(options.output / "latency.json", json.dumps(latencies(calls, 2) | costs))


def _time_and_memory(prompts_path: str, name: str, factor: int) -> tuple[float, float]:
    """Seconds, and the peak of the bytes that tensors hold beyond the model, for a prompt and output `factor` long."""
    model = gpt2()
    prompts = [row for row in read_prompts(model, prompts_path, 9, 32 * factor) if len(row) > 32 * factor]
    call = partial(gpt2_calls(model, torch.tensor(prompts), (8,), max_new_tokens=NEW_TOKENS * factor)[name], 0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = trace.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return seconds(call), float(np.cumsum([size for _, size in changes]).max())


def scaling(options: argparse.Namespace) -> None:
    for name in ("distinct 8", "beams 8"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            short, long = (pool.submit(_time_and_memory, options.prompts, name, f).result() for f in (1, 10))
        print(f"{name}: {short[0]:.2f} to {long[0]:.2f} s, {short[1] / 1e6:.0f} to {long[1] / 1e6:.0f} MB", flush=True)


def chat(options: argparse.Namespace) -> None:
    model = LHTSForCausalLM.from_base(CHAT_MODEL, dtype="float32")
    prompts = read_prompts(model, options.prompts, options.num_prompts or 48, None)
    ends = model.end_token_ids
    costs = json.loads(git("show", "615e58b:model_cards/lhts-smollm2-135m-instruct/config.json"))["length_costs"]

    def own(sampler: Sampler | ParticleSampler) -> Json:
        samples = Engine(model, 128, ends, 96).sample(prompts, sampler)
        return {"tokens": samples.tokens, "log_probs": samples.log_probs, "rows": samples.rows}

    def resampled() -> Json:
        """Its cost is that of one prompt at a time: K rows until the pool's last particle ends."""
        old = resampling(model)
        old.config.length_costs = costs
        found: Json = {"tokens": [], "log_probs": [], "rows": []}
        for begin in range(0, len(prompts), 4):
            ids, mask, _ = pad_left(prompts[begin : begin + 4], model.config.start_token_id)
            settings = {"num_particles": 8, "max_new_tokens": 128, "pad_token_id": -1, "return_dict_in_generate": True}
            output = old.generate(ids, attention_mask=mask, long_horizon_temperature=T, **settings)
            found["tokens"] += [row[row >= 0].tolist() for row in output.sequences[:, ids.shape[1] :]]
            found["log_probs"] += output.log_probs.tolist()
            found["rows"] += (8 * (output.particles[..., ids.shape[1] :] >= 0).sum(2).amax(1)).tolist()
        return found

    runs: dict[str, Callable[[], Json]] = {f"myopic {t}": partial(own, Sampler(None, t)) for t in (T, 0.25, 0)}
    for n in (0, 2, 4):
        runs[f"distinct 4, neutral repeats {n}"] = partial(own, ParticleSampler(T, 4, neutral_repeats=n))
    cost = float(interpolate_costs(costs, torch.tensor([T])))
    runs["distinct 4, neutral policy"] = partial(own, ParticleSampler(T, 4, cost))
    runs["resampling 8"] = resampled
    results: dict[str, Samples] = {}
    for name, run in runs.items():
        results[name] = samples = Samples(end_token_ids=ends, **once(options.output / f"chat {name}.json", run))
        figures = text_figures(samples, len(prompts))
        sweep = [found for key, found in results.items() if key.startswith("myopic")]
        cells = [show(figures["log_likelihood"]), show(figures["length"], 0), show(figures["stopped"])]
        cells += [show(figures["repetition_4"], 3), show(excess_repetition(samples, sweep, len(prompts), 4), 3)]
        rows = ratio(np.array(samples.rows), np.array([len(row) for row in samples.tokens]))
        print(f"| {name} | {' | '.join(cells)} | {show(rows, 1)} |", flush=True)
    columns = {name: text_columns(samples, len(prompts))["log_likelihood"] for name, samples in results.items()}
    for name in (name for name in results if name.startswith("distinct")):
        lead = jackknife(lambda a, b, c, d: a / b - c / d, *columns[name], *columns["resampling 8"])
        print(f"{name}, less resampling 8: {show(lead, 3)} in log p a token")


def plot(options: argparse.Namespace) -> None:
    costs, gains = (json.loads((options.output / f"{name}.json").read_bytes()) for name in ("latency", "gain"))
    figure = Figure(figsize=(10, 4), layout="constrained")
    titles = {"elbo": "closer to the target (tempered ELBO)", "log_p": "likelier (log p of the output)"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method, color in METHODS.items():
            xs = [costs[f"{method} {size}"]["value"] for size in SIZES]
            points = [gains[f"{method} {size}"][measure] for size in SIZES]
            ys = [point["value"] for point in points]
            errors = [point["high"] - point["value"] for point in points]
            axes.errorbar(xs, ys, errors, fmt="o-", color=color, label=method, elinewidth=0.5, markersize=4)
            for size, x, y in zip(SIZES, xs, ys, strict=True):
                axes.annotate(str(size), (x, y), (4, 4), textcoords="offset points", fontsize=8, color=color)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(title=title, xlabel="latency, as a multiple of one stock sample", ylabel=f"nats over myopic {T}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(loc="lower right")
    figure.savefig(options.output / "particles.png", dpi=110)


def main() -> None:
    parts = {part.__name__: part for part in (gain, latency, scaling, chat, plot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("prompts", nargs="?", help="A file of texts, such as WebText, or for `chat` of chat rows.")
    parser.add_argument("--num_prompts", type=int)
    parser.add_argument("--output", type=Path, default=Path("outputs/particles"))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This model is untrained")
    if options.part in ("gain", "chat"):
        reuse_freed_memory()
    parts[options.part](options)


if __name__ == "__main__":
    main()
