"""Training recipes at equal compute, on a model that is small enough for the intervals to separate.

Compute is counted in tokens through the network, and a pass with gradients counts twice. Each recipe is trained at
each learning rate. The rate is picked on half of the held-out prompts, and the other half is reported. Results are
kept in the output folder as they come, and a rerun does only what is missing.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from keeping import once
from peft import LoraConfig
from torch import nn
from transformers import PrinterCallback, get_linear_schedule_with_warmup

from lhts_hf import LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments
from lhts_hf.cli.machine import best_device, prepare_device
from lhts_hf.evaluation.intervals import mean
from lhts_hf.evaluation.samples import ParticleSampler, Sampler
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.evaluation.summaries import text_figures
from lhts_hf.files import Json
from lhts_hf.hub.card import show
from lhts_hf.hub.tokenizers_by_name import own_tokenizer
from lhts_hf.lm.model_prefix import pad_left

RELEASE = Path(__file__).parents[2] / "model_cards/lhts-text8"
T = 0.5
PROMPT = 16
LENGTH = 48
ROWS = 32
POOL = 8
HELD_OUT = 1024
OWN: Json = {"sample_source": "model"}
RECIPES: dict[str, Json] = {
    "myopic samples, horizon 3": {"horizon": 3},
    "myopic samples, horizon 8": {"horizon": 8},
    "own samples, horizon 3": {**OWN, "horizon": 3},
    "own samples, horizon 8": {**OWN, "horizon": 8},
    "own samples, horizon 16": {**OWN, "horizon": 16},
    "own samples, the whole output": {**OWN, "horizon": LENGTH},
    "distilling 8 particles": {"distil": True},
    "horizon 16, no lookahead term": {**OWN, "lookahead_rank": 0},
    "horizon 16, no prefix": {**OWN, "frozen": "temperature_prefix"},
    "horizon 16, no LoRA": {**OWN, "frozen": "lora_"},
}


class Run(NamedTuple):
    recipe: str
    budget: int
    rate: float


def load(text: Path) -> tuple[LHTSForCausalLM, list[list[int]], list[list[int]]]:
    """The untrained character model, and prompts to train on and to measure on."""
    model = LHTSForCausalLM.from_base(RELEASE / "reference")
    model.config.length_policy = "exact"
    nn.Module.to(model, prepare_device(best_device()))
    tokenizer = own_tokenizer(LHTSForCausalLM.from_pretrained(RELEASE))
    assert tokenizer is not None
    ids = tokenizer(text.read_text(encoding="utf-8")[:330_000], add_special_tokens=False, verbose=False).input_ids
    prompts = [[*model.config.start_tokens, *ids[i : i + PROMPT]] for i in range(0, len(ids) - PROMPT, PROMPT)]
    return model, prompts[HELD_OUT:], prompts[:HELD_OUT]


def measure(model: LHTSForCausalLM, prompts: list[list[int]], sampler: Sampler | ParticleSampler) -> Json:
    samples = Engine(model, LENGTH, [], 512).sample(prompts, sampler)
    return {"elbo": samples.elbo(T, 0).tolist(), **text_figures(samples, len(prompts))}


def distil(model: LHTSForCausalLM, prompts: list[list[int]], steps: int, rate: float) -> None:
    """Minimise the cross-entropy from each prompt's weighted pool of particles, which the model itself steers."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, steps)
    for step in range(steps):
        part = [prompts[(step * ROWS // POOL + index) % len(prompts)] for index in range(ROWS // POOL)]
        pools = Engine(model, LENGTH, [], ROWS, step).sample(part, ParticleSampler(T, POOL, 0.0)).pools
        rows = [prompt + output.tokens for prompt, pool in zip(part, pools, strict=True) for output in pool]
        ids = pad_left(rows, model.config.start_token_id, model.device).input_ids
        logits = model(ids[:, :-1], long_horizon_temperature=T, logits_to_keep=LENGTH).logits
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, -LENGTH:], reduction="none").mean(1)
        (losses @ losses.new_tensor([output.weight for pool in pools for output in pool]) / len(pools)).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def train(model: LHTSForCausalLM, prompts: list[list[int]], run: Run, steps: int) -> None:
    settings = {"temperatures": [T], "length_policy": "exact", "max_new_tokens": LENGTH, **RECIPES[run.recipe]}
    frozen = settings.pop("frozen", None)
    distils = settings.pop("distil", False)
    settings |= {"max_steps": 1, "learning_rate": 0.0} if distils else {"max_steps": steps, "learning_rate": run.rate}
    settings |= {"per_device_train_batch_size": ROWS, "save_strategy": "no", "disable_tqdm": True, "chunk_size": 4096}
    settings["use_cpu"] = model.device.type == "cpu"
    rows = [{"input_ids": prompt, "labels": [-100] * len(prompt)} for prompt in prompts[: steps * ROWS]]
    with tempfile.TemporaryDirectory() as folder:
        args = LHTSTrainingArguments(folder, **{"sample_source": "myopic", **settings})
        lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
        trainer = LHTSTrainer(model, args, train_dataset=rows, peft_config=lora)
        trainer.remove_callback(PrinterCallback)
        for name, weight in model.named_parameters():
            if frozen and frozen in name:
                weight.requires_grad_(False)
        trainer.train()  # for distilling, this only sets the lookahead term's units
    if distils:
        distil(model, prompts, steps, run.rate)


def step_cost(recipe: Json) -> int:
    """Tokens through the network in one step: sampling, with q beside p if it is used, and the pass with gradients."""
    prompts = ROWS // POOL if "distil" in recipe else ROWS
    networks = 2 if "distil" in recipe or "sample_source" in recipe else 1
    return networks * (prompts * PROMPT + ROWS * LENGTH) + 2 * ROWS * (PROMPT + LENGTH)


def attempt(text: Path, run: Run) -> Json:
    torch.set_num_threads(1)
    model, training, held_out = load(text)
    train(model, training, run, max(1, round(run.budget / step_cost(RECIPES[run.recipe]))))
    return measure(model.eval(), held_out, Sampler(T))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="330,000 characters of text8.")
    parser.add_argument("--budgets", type=int, nargs="+", default=[400_000])
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("outputs/ablations"))
    options = parser.parse_args()
    runs = [Run(recipe, budget, rate) for budget, recipe, rate in product(options.budgets, RECIPES, options.rates)]
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        paths = {run: options.output / f"{run.recipe} {run.budget} {run.rate}.json" for run in runs}
        jobs = {run: pool.submit(once, paths[run], partial(attempt, options.text, run)) for run in runs}
        model, _, prompts = load(options.text)
        rows = {f"myopic {t}": measure(model, prompts, Sampler(None, t)) for t in (0.35, 0.4, 0.45, T)}

        def on_first_half(result: Json) -> float:
            return float(np.mean(result["elbo"][::2]))

        baseline = np.array(max(rows.values(), key=on_first_half)["elbo"])
        rows |= {f"{k} particles": measure(model, prompts, ParticleSampler(T, k, 0.0)) for k in (2, 4, 8)}
        for budget, recipe in product(options.budgets, RECIPES):
            results = {rate: jobs[Run(recipe, budget, rate)].result() for rate in options.rates}
            rate = max(results, key=lambda rate: on_first_half(results[rate]))
            rows[f"{recipe}; {budget:,} tokens at {rate:g}"] = results[rate]
    for name, result in rows.items():
        gain = mean((result["elbo"] - baseline)[1::2])
        print(f"| {name} | {show(gain)} | {show(result['log_likelihood'])} | {show(result['repetition_4'], 3)} |")


if __name__ == "__main__":
    main()
