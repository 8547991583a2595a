"""Particles beside stock sampling and beam search on one GPU, with a Llama of 7B random weights in bf16."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from timing import latencies
from transformers import AutoModelForCausalLM, LlamaConfig

from lhts_hf import LHTSForCausalLM
from lhts_hf.files import Json
from lhts_hf.hub.card import show

T = 0.5
PROMPT = 2000
NEW_TOKENS = 64
LENGTH: Json = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}


def waits_per_token(call: Callable[[], object]) -> float:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught) / NEW_TOKENS


def extra_gigabytes(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def run_to_end(call: Callable[[], object], turn: int) -> None:
    call()
    torch.cuda.synchronize()


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(LlamaConfig(max_position_embeddings=4096), dtype=torch.bfloat16).eval()
    model = LHTSForCausalLM.from_base(base)
    ids = torch.randint(3, 32000, (1, PROMPT), device="cuda")
    ids[0, 0] = base.config.bos_token_id
    stock = partial(base.generate, ids, attention_mask=torch.ones_like(ids), **LENGTH)
    calls = {
        "stock": partial(stock, do_sample=True, temperature=T, top_k=0),
        "8 particles": partial(model.generate, ids, long_horizon_temperature=T, num_particles=8, **LENGTH),
        "8 beams": partial(stock, num_beams=8),
    }
    ratios = latencies({name: partial(run_to_end, call) for name, call in calls.items()}, 3)
    for name, call in calls.items():
        print(f"| {name} | {show(ratios[name])} | {waits_per_token(call):.1f} | {extra_gigabytes(call):.2f} GB |")


if __name__ == "__main__":
    main()
