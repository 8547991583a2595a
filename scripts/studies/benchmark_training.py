"""Training speed and peak memory on GPT-2, against a stock Trainer finetune. Run it on an idle machine.

Each case runs in a process of its own. The first step, which includes the warm-up, is not timed.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from lhts_hf import LHTSTrainer, LHTSTrainingArguments
from lhts_hf.cli.machine import reuse_freed_memory

MODEL = "openai-community/gpt2"
BODY = 2 * 84.9e6
HEAD = 2 * 38.6e6  # FLOPs a token in one pass through GPT-2's matrices, attention aside
FLOPS = {
    "stock": 3 * BODY + 3 * HEAD,
    "full": 4 * BODY + 5 * HEAD,
    "lora": 3 * BODY + 4 * HEAD,
    "lora-compiled": 3 * BODY + 4 * HEAD,
    "sampled-bf16": 3 * BODY + 4 * HEAD,
}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def measure(case: str, steps: int) -> tuple[float, float]:
    """Tokens a second, and peak memory in GB. Every case has 2,048 tokens a step."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    ids = torch.randint(50256, (2 * (steps + 1), 1024), generator=torch.Generator().manual_seed(0))
    ids[:, 0] = model.config.bos_token_id
    rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {"output_dir": folder, "max_steps": steps + 1, "per_device_train_batch_size": 2}
        settings |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        if case == "stock":
            Trainer(model, TrainingArguments(**settings), train_dataset=rows, callbacks=[clock]).train()
        else:
            sampled = case == "sampled-bf16"
            if sampled:  # as `lhts train` runs
                reuse_freed_memory()
                settings |= {"per_device_train_batch_size": 64, "max_new_tokens": 32, "bf16": True}
            args = LHTSTrainingArguments(**settings, length_policy="exact", torch_compile=case == "lora-compiled")
            lora = None if case == "full" else LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
            LHTSTrainer(model, args, None, None if sampled else rows, peft_config=lora, callbacks=[clock]).train()
    speed = 2048 * steps / (clock.times[-1] - clock.times[0])
    return speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def peak_flops(dtype: torch.dtype) -> float:
    """The best rate of a large torch.mm."""
    left = torch.randn(2048, 2048).to(dtype)
    right = torch.randn(2048, 2048).to(dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        torch.mm(left, right)
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(FLOPS)[1:], default=["full", "lora", "sampled-bf16"])
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    peaks = {False: peak_flops(torch.float32), True: peak_flops(torch.bfloat16)}
    results = {}
    for case in ["stock", *options.cases]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results[case] = speed, memory = pool.submit(measure, case, options.steps).result()
        peak = peaks["bf16" in case]
        (stock_speed, stock_memory) = results["stock"]
        print(
            f"{case}: {speed:.0f} tokens/s ({speed / stock_speed:.2f} of stock), {memory:.2f} GB "
            f"({memory / stock_memory:.2f} of stock), {speed * FLOPS[case] / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
