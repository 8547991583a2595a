"""ELBO gain over myopic temperature at T = 0.8 on GPT-2: against training time, or beside Quark.

Results are kept in the output folder as they come, and a rerun does only what is missing.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from keeping import once
from matplotlib.figure import Figure
from peft import LoraConfig
from transformers import TrainerCallback

from lhts_hf import (
    LHTSForCausalLM,
    LHTSTrainer,
    LHTSTrainingArguments,
    QuarkTrainer,
    QuarkTrainingArguments,
    SamplingParams,
)
from lhts_hf.cli.machine import has_fast_bf16, reuse_freed_memory
from lhts_hf.data.loading import iter_rows, load_rows
from lhts_hf.evaluation.elbo import ElboSampler
from lhts_hf.evaluation.intervals import by_prompt, mean
from lhts_hf.evaluation.summaries import text_figures
from lhts_hf.files import Json
from lhts_hf.hub.card import show
from lhts_hf.hub.tokenizers_by_name import own_tokenizer
from lhts_hf.inference.prompts import prompts_from_rows

MODEL = "openai-community/gpt2"
T = 0.8
MINUTES = (5, 10, 15)
BF16 = has_fast_bf16(torch.device("cpu"))


class Study:
    def __init__(self, prompts: str, samples: int, folder: Path) -> None:
        base = LHTSForCausalLM.from_base(MODEL)
        self.prompts = prompts_from_rows(base, own_tokenizer(base), iter_rows(prompts), None, 11, 16)
        self.samples = samples
        self.folder = folder
        sweep = [
            self.once(f"myopic {t}", partial(self.measure, base, SamplingParams(sampler="myopic", temperature=t)))
            for t in (0.78, T)
        ]
        self.baseline = max(sweep, key=lambda result: np.mean(result["elbo"]))

    def once(self, name: str, compute: Callable[[], Json]) -> Json:
        return once(self.folder / f"{name}.json", compute)

    def measure(self, model: LHTSForCausalLM, sampler: SamplingParams | None = None) -> Json:
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            samples = ElboSampler(model, None, 16, ignore_eos=True, batch_size=128).sample(
                self.prompts, sampler or SamplingParams(long_horizon_temperature=T), self.samples
            )
        count = len(self.prompts)
        return {"elbo": by_prompt(samples.elbo(T, 0), count).tolist(), **text_figures(samples, count)}

    def gain(self, result: Json, over: Json | None = None) -> Any:
        return mean(np.subtract(result["elbo"], (over or self.baseline)["elbo"]))


def curve(study: Study, model: LHTSForCausalLM, parts: Json, **kwargs: Any) -> Json:
    """Train, and measure at each of MINUTES. The clock is the process's CPU time, so other work does not count."""
    points: list[Json] = []

    class Measure(TrainerCallback):
        start = 0.0

        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = time.process_time()

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            elapsed = time.process_time() - self.start
            if elapsed >= 60 * MINUTES[len(points)]:
                points.append({"minutes": elapsed / 60, "tokens": trainer.tokens_trained, **study.measure(model)})
                self.start = time.process_time() - elapsed  # measuring is not training time
                control.should_training_stop = len(points) == len(MINUTES)

    with tempfile.TemporaryDirectory() as folder:
        args = LHTSTrainingArguments(folder, use_cpu=True, bf16=BF16, save_strategy="no", disable_tqdm=True, **kwargs)
        trainer = LHTSTrainer(model, args, callbacks=[Measure()], **parts)
        trainer.train()
    return {"points": points}


def default_curve(study: Study) -> Json:
    """The start of a run of `lhts train --max_steps 200`."""
    settings = {"per_device_train_batch_size": 64 if BF16 else 32, "warmup_steps": 0.03, "neutral_repeats": 2}
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    return curve(study, LHTSForCausalLM.from_base(MODEL), {"peft_config": lora}, max_steps=200, **settings)


def papers_curve(study: Study, corpus: str) -> Json:
    """Appendix A's recipe on 2 rows of 1,024 tokens a step, trained for the one temperature that is measured."""
    model = LHTSForCausalLM.from_base(MODEL, myopic_skip=False)
    parts = {"train_dataset": load_rows(corpus)}
    method = {"estimator": "paper", "length_policy": "exact", "temperatures": [T], "horizon": 8, "kl_beta": 0.05}
    optimizer = {"learning_rate": 1e-4, "weight_decay": 0.01, "max_grad_norm": 0.25, "lr_scheduler_type": "constant"}
    return curve(study, model, parts, max_steps=10**6, per_device_train_batch_size=2, **method, **optimizer)


def quark_point(study: Study) -> Json:
    """Quark for the second of MINUTES. It is saved in the output folder, for the benchmarks."""

    class Stop(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_training_stop = time.process_time() - start >= 60 * MINUTES[1]

    settings: Any = {"exploration_steps": 12, "exploration_samples": 128, "max_new_tokens": 48, "learning_rate": 1e-4}
    settings |= {"lr_scheduler_type": "constant", "use_cpu": True, "bf16": BF16, "save_strategy": "no"}
    args = QuarkTrainingArguments(
        str(study.folder / "quark"), per_device_train_batch_size=8, max_steps=10**6, **settings
    )
    trainer = QuarkTrainer(MODEL, args, callbacks=[Stop()])
    start = time.process_time()
    trainer.train()
    spent = {"minutes": (time.process_time() - start) / 60, "steps": trainer.state.global_step}
    trainer.save_model()
    # The best control token is the same thing as a prefix at one temperature, and in that form it can be measured.
    controlled = trainer.model
    network = copy.deepcopy(controlled.model)
    embeddings = controlled.model.get_input_embeddings().weight.data
    network.resize_token_embeddings(controlled.size)
    model = LHTSForCausalLM.from_base(network, myopic_skip=False, start_token_id=controlled.start)
    model.temperature_prefix.vector.data = (embeddings[controlled.best] - embeddings[controlled.start]) / (1 - T)
    model.config.base_finetuned = True
    model.set_reference(controlled.reference)
    return {**spent, **study.measure(model)}


def print_rows(study: Study, results: Json, over: Json) -> None:
    for name, result in {"myopic": study.baseline, **results}.items():
        cells = study.gain(result), study.gain(result, over), result["log_likelihood"]
        print(f"| {name} | {' | '.join(map(show, cells))} | {show(result['repetition_1'], 3)} |")


def plot(study: Study, curves: dict[str, list[Json]]) -> None:
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, points), color in zip(curves.items(), ("#d55e00", "#0072b2"), strict=True):
        gains = [study.gain(point) for point in points]
        values = [gain["value"] for gain in gains]
        errors = [gain["high"] - gain["value"] for gain in gains]
        axes.errorbar([point["minutes"] for point in points], values, errors, fmt="o-", color=color, label=name)
        for point, gain in zip(points, gains, strict=True):
            print(f"{name}, {point['minutes']:.1f} min, {point['tokens']} tokens: {show(gain)}")
    axes.axhline(0, color="#555555", linestyle="--", label="tuned myopic temperature")
    axes.set(xlabel="minutes of training on one core, sampling included", ylabel="ELBO gain at T = 0.8, nats", xlim=0)
    axes.legend()
    figure.savefig(study.folder / "curve.png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["curve", "quark"])
    parser.add_argument("prompts", help="A file of held-out texts.")
    parser.add_argument("--samples_per_prompt", type=int, default=4)
    parser.add_argument("--corpus", help="For the curve: the text that the paper's recipe trains on.")
    parser.add_argument("--output", type=Path, default=Path("outputs/recipes"))
    options = parser.parse_args()
    if options.what == "curve" and not options.corpus:
        parser.error("the curve needs --corpus")
    reuse_freed_memory()
    study = Study(options.prompts, options.samples_per_prompt, options.output)
    torch.set_num_threads(1)
    if options.what == "quark":
        own = study.once("default recipe", partial(default_curve, study))["points"][1]
        return print_rows(study, {"LHTS": own, "Quark": study.once("quark", partial(quark_point, study))}, own)
    runs = {
        "default recipe": partial(default_curve, study),
        "paper's recipe": partial(papers_curve, study, options.corpus),
    }
    plot(study, {name: study.once(name, run)["points"] for name, run in runs.items()})


if __name__ == "__main__":
    main()
