"""Speed, memory and precision on one GPU, with a Llama of 7B random weights in bf16. It downloads nothing."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from timing import latencies, seconds
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback

from lhts_hf import LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments
from lhts_hf.hub.card import show
from lhts_hf.lm.base_models import checksums

T = 0.5
NEW_TOKENS = 64
LENGTH: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.events: list[torch.cuda.Event] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()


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


def compare(calls: dict[str, Callable[[], object]]) -> None:
    ratios = latencies({name: lambda turn, call=call: call() for name, call in calls.items()}, 3)
    for name, call in calls.items():
        costs = f"{waits_per_token(call):.1f} waits a token, {extra_gigabytes(call):.2f} GB"
        print(f"{name}: {show(ratios[name])} of the first's latency, {costs}", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", "This model is untrained")
    torch.manual_seed(0)
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(LlamaConfig(max_position_embeddings=4096), dtype=torch.bfloat16).eval()
    model = LHTSForCausalLM.from_base(base)
    print(f"{torch.cuda.get_device_name()}. Checksums take {seconds(lambda: checksums(base)):.1f} s.")
    for length in (2000, 64):
        ids = torch.randint(3, 32000, (1, length), device="cuda")
        ids[0, 0] = base.config.bos_token_id
        stock = partial(base.generate, ids, attention_mask=torch.ones_like(ids), **LENGTH)
        own = partial(model.generate, ids, long_horizon_temperature=T, **LENGTH)
        sample = partial(stock, do_sample=True, temperature=T, top_k=0)
        print(f"A prompt of {length} tokens:")
        compare({"stock": sample, "8 particles": partial(own, num_particles=8), "8 beams": partial(stock, num_beams=8)})

    found = own(num_particles=8, return_dict_in_generate=True)
    with torch.no_grad():
        log_p = base(found.sequences[:, :-1], logits_to_keep=NEW_TOKENS).logits.float().log_softmax(-1)
    expected = log_p.gather(2, found.sequences[:, -NEW_TOKENS:, None]).sum()
    print(f"log p of an output: {float(found.log_probs):.2f} by particles, {float(expected):.2f} by the stock model")

    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {"sample_source": "model", "temperatures": [T], "learning_rate": 1e-4, "bf16": True}
        settings |= {"max_steps": 4, "per_device_train_batch_size": 32, "max_new_tokens": NEW_TOKENS}
        args = LHTSTrainingArguments(folder, save_strategy="no", disable_tqdm=True, chunk_size=1024, **settings)
        lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
        memory = extra_gigabytes(LHTSTrainer(model, args, peft_config=lora, callbacks=[clock]).train)
    torch.cuda.synchronize()
    step = clock.events[0].elapsed_time(clock.events[-1]) / 3000
    print(f"Training on its own samples: {step:.1f} s a step of 32 x {NEW_TOKENS} tokens, {memory:.1f} GB more")
    model.eval()
    torch.cuda.empty_cache()
    with torch.device("cuda"):  # the first base model now has adapter layers in it
        plain = AutoModelForCausalLM.from_config(base.config, dtype=torch.bfloat16).eval()
    sample = partial(plain.generate, ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **LENGTH)
    compare({"stock": sample, "trained": own, "trained, 8 particles": partial(own, num_particles=8)})


if __name__ == "__main__":
    main()
