"""The paper's section 6.2 on the character model: Algorithm 1 as published, beside our default estimator and model.

Each run's result is kept in the output folder, and a rerun does only what is missing. Several processes can share the
folder, each with its own --runs. plot_algorithm_1.py turns the folder into tables and pictures.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from keeping import once
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lhts_hf import LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments
from lhts_hf.evaluation.intervals import mean, ratio
from lhts_hf.evaluation.metrics import repeats
from lhts_hf.evaluation.summaries import distinct_interval
from lhts_hf.files import Json
from lhts_hf.inference.torch_backend import best_device

RELEASE = Path(__file__).parents[2] / "model_cards/lhts-text8"
START = 0
LENGTH = 127
SHARDS = 40
SHARD_ROWS = 16384
SAMPLES = 4096
CELL_SAMPLES = 256
TEMPERATURES = (0.9, 1.0, 1.1)
LONG_HORIZON = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1.0)
MYOPIC = (0.1, 0.3, 0.5, 0.7, 1.0)
MYOPIC_SWEEP = (0.84, 0.87, 0.9, 1.0, 1.1, 1.13, 1.16)


class Run(NamedTuple):
    method: str  # "paper" or "default"
    batch: int = 512
    rate: float = 5e-4
    steps: int = 1200
    corpus: bool = False  # train on text8 itself, and not on samples of p
    temperature: float | None = None  # train for this one T, and not for 0.9 to 1.1
    prefix_std: float = 0.58  # of the prefix vector at the start. This is that of torch's `Linear(1, width)`.
    grid: bool = False  # also measure the paper's Figure 4


BATCHES = (8, 32, 128, 512)
RUNS = {
    **{f"paper-{batch}": Run("paper", batch, grid=batch == 512) for batch in BATCHES},
    **{f"default-{batch}": Run("default", batch, rate=1.5e-3, prefix_std=0, grid=batch == 512) for batch in BATCHES},
    "corpus": Run("paper", corpus=True, grid=True),
    "zero-prefix": Run("paper", prefix_std=0),
    "one-temperature": Run("paper", temperature=0.9),
    "large-prefix": Run("paper", prefix_std=2.5, grid=True),
    "long": Run("paper", steps=2400, grid=True),
}


def sample_shard(index: int, folder: Path) -> Tensor:
    """Rows that p wrote, with their start tokens. They are kept on disk, so that all runs see the same ones."""
    path = folder / f"samples-{index}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            device = best_device()
            dtype = torch.float32 if device.type == "cpu" else torch.float16
            model = nn.Module.to(AutoModelForCausalLM.from_pretrained(RELEASE / "reference", dtype=dtype), device)
            starts = torch.full((SHARD_ROWS, 1), START, device=device)
            with torch.random.fork_rng():
                torch.manual_seed(index)
                rows = model.generate(starts, max_new_tokens=LENGTH, do_sample=True, top_k=0)
            save_file({"rows": rows.to(torch.uint8)}, path)
            torch.cuda.empty_cache()
    return load_file(path)["rows"]


def sampled_batches(size: int, folder: Path) -> Iterator[Tensor]:
    for index in cycle(range(SHARDS)):
        yield from sample_shard(index, folder).split(size)


def corpus_batches(size: int, text: Path) -> Iterator[Tensor]:
    """Windows of the text at random places, after the start token."""
    characters = text.read_text(encoding="utf-8").strip()
    vocabulary = AutoTokenizer.from_pretrained(RELEASE, trust_remote_code=False).get_vocab()
    windows = torch.tensor([vocabulary[character] for character in characters]).unfold(0, LENGTH, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        yield nn.functional.pad(windows[torch.randint(len(windows), (size,), generator=generator)], (1, 0), value=START)


def load(myopic_skip: bool = True) -> LHTSForCausalLM:
    model = LHTSForCausalLM.from_base(RELEASE / "reference", myopic_skip=myopic_skip)
    return nn.Module.to(model, best_device())


def train(run: Run, batches: Iterator[Tensor]) -> LHTSForCausalLM:
    """Appendix A's settings. The rows come from the collator, so that a million of them need no tokenizing."""
    is_paper = run.method == "paper"
    model = load(myopic_skip=not is_paper)
    nn.init.normal_(model.temperature_prefix.vector, std=run.prefix_std)
    settings: Json = {"horizon": 25, "log_weight_clip": 3, "length_policy": "exact", "warmup_steps": 0.03}
    settings |= {"temperatures": [run.temperature]} if run.temperature else {"temperature_range": [0.9, 1.1]}
    settings |= {"max_steps": run.steps, "per_device_train_batch_size": run.batch, "learning_rate": run.rate}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 100, "chunk_size": run.batch * LENGTH}
    settings |= {"use_cpu": model.device.type == "cpu", "bf16": model.device.type == "cuda", "sample_source": "corpus"}
    if is_paper:
        settings |= {"estimator": "paper", "weight_decay": 0.001, "max_grad_norm": 0.25}
    with tempfile.TemporaryDirectory() as folder:
        LHTSTrainer(
            model,
            LHTSTrainingArguments(folder, **settings),
            data_collator=lambda rows: {"input_ids": next(batches).long()},
            train_dataset=[{"input_ids": [START, 1]}] * (16 * run.batch),
            peft_config=None if is_paper else LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"),
        ).train()
    return model.eval()


class Draws(NamedTuple):
    """Each has a row for each sample. The last two are summed over the vocabulary, which leaves them less noise."""

    tokens: np.ndarray
    log_p: np.ndarray
    expected_log_p: np.ndarray
    entropy: np.ndarray


@torch.no_grad()
def draw(model: LHTSForCausalLM, long_horizon: list[float], myopic: list[float]) -> Draws:
    """One sample for each pair of temperatures."""
    starts = torch.full((len(myopic), 1), START, device=model.device)
    rows = model.generate(starts, long_horizon_temperature=long_horizon, temperature=myopic, max_new_tokens=LENGTH)
    logits = model(rows[:, :-1], long_horizon_temperature=long_horizon, use_cache=False).logits
    log_q = (logits / logits.new_tensor(myopic)[:, None, None]).log_softmax(-1)
    log_p = model.reference().network(rows[:, :-1], use_cache=False).logits.log_softmax(-1)
    terms = (log_p.gather(2, rows[:, 1:, None]), log_q.exp() * log_p, -log_q.exp() * log_q)
    draws = Draws(rows[:, 1:].cpu().numpy(), *(term.double().sum((1, 2)).cpu().numpy() for term in terms))
    torch.cuda.empty_cache()
    return draws


def figures(draws: Draws) -> Json:
    """The tempered ELBO at each temperature, and the text's likelihood, repetition and variety."""
    tokens = draws.tokens.tolist()
    return {
        **{f"elbo {value}": mean(draws.expected_log_p / value + draws.entropy) for value in TEMPERATURES},
        "log_likelihood": mean(draws.log_p / LENGTH),
        "entropy": mean(draws.entropy / LENGTH),
        "repetition_4": ratio(*np.array([repeats(row, 4) for row in tokens]).T),
        "distinct_16": distinct_interval(tokens[:CELL_SAMPLES], CELL_SAMPLES, 16),
        "tokens": tokens[:3],
    }


def measure_cells(model: LHTSForCausalLM, cells: list[tuple[float, float]]) -> Json:
    """The figures at each pair of a long horizon temperature and a myopic one on top."""
    found = {}
    size = SAMPLES // CELL_SAMPLES
    for batch in (cells[begin : begin + size] for begin in range(0, len(cells), size)):
        draws = draw(model, *np.repeat(batch, CELL_SAMPLES, 0).T.tolist())
        for cell, *parts in zip(batch, *(np.split(part, len(batch)) for part in draws), strict=True):
            found[" ".join(map(str, cell))] = figures(Draws(*parts))
    return found


def measure_myopic() -> Json:
    model = load()
    sweep = {}
    for value in MYOPIC_SWEEP:
        rounds = [draw(model, [1.0] * SAMPLES, [value] * SAMPLES) for _ in range(3)]
        sweep[f"{value}"] = figures(Draws(*map(np.concatenate, zip(*rounds, strict=True))))
    return {"sweep": sweep, "grid": measure_cells(model, [(1.0, value) for value in sorted({*MYOPIC, 0.2, 0.4})])}


def measure_model(model: LHTSForCausalLM, temperatures: Sequence[float], grid: bool) -> Json:
    result = {"at": {f"{value}": figures(draw(model, [value] * SAMPLES, [1.0] * SAMPLES)) for value in temperatures}}
    if grid:
        result["grid"] = measure_cells(model, list(product(LONG_HORIZON, MYOPIC)))
    return result


def measure_release() -> Json:
    return measure_model(nn.Module.to(LHTSForCausalLM.from_pretrained(RELEASE), best_device()), TEMPERATURES, True)


def measure_run(run: Run, text: Path, folder: Path) -> Json:
    model = train(run, corpus_batches(run.batch, text) if run.corpus else sampled_batches(run.batch, folder))
    result = measure_model(model, [run.temperature] if run.temperature else TEMPERATURES, run.grid)
    return {"run": run._asdict(), "prefix_std": float(model.temperature_prefix.vector.detach().std()), **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="The part of text8 that the character model was trained on.")
    parser.add_argument("--runs", nargs="+", choices=["myopic", "release", *RUNS])
    parser.add_argument("--output", type=Path, default=Path("outputs/algorithm_1"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length of the cache
    jobs = {"myopic": measure_myopic, "release": measure_release}
    jobs |= {name: partial(measure_run, run, options.text, options.output) for name, run in RUNS.items()}
    for name in options.runs or jobs:
        once(options.output / f"{name}.json", jobs[name])


if __name__ == "__main__":
    main()
