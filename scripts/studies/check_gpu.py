"""What only a GPU can check, on the character model and on models with random weights.

`samplers` sets each sampler beside the CPU's, `precisions` trains in half precision, and `speed` times decoding. Run
`sharding` under `accelerate launch --config_file scripts/accelerate/fsdp.yaml`. With `--backend gloo`, several
processes can share one GPU.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback

from lhts_hf import LLM, LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments, SamplingParams
from lhts_hf.core.intervals import mean, show
from lhts_hf.files import Json
from lhts_hf.inference.replies import Prompt, Reply
from lhts_hf.lm.sampling_params import SAMPLERS

RELEASES = Path(__file__).parents[2] / "model_cards"
SMOLLM2_360M: Json = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15}
SIZES: Json = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ROWS = [{"input_ids": [*range(3, 20), 20 + row, 60 - row], "labels": [-100] * 19} for row in range(14)]


class Gradient(TrainerCallback):
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.value = torch.cat([w.grad.flatten().float() for w in kwargs["model"].parameters() if w.grad is not None])


def trainer_for(folder: Path, has_lora: bool = False, **settings: Any) -> LHTSTrainer:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_key_value_heads=2, initializer_range=0.1, **SIZES))
    defaults = {"max_steps": 4, "max_new_tokens": 12, "disable_tqdm": True, "overwrite_output_dir": True}
    args = LHTSTrainingArguments(str(folder), **{**defaults, **settings})
    lora = LoraConfig(r=4, target_modules="all-linear") if has_lora else None
    trainer = LHTSTrainer(model, args, train_dataset=ROWS, peft_config=lora)
    trainer.remove_callback(PrinterCallback)
    return trainer


def check_precisions(folder: Path) -> None:
    """Each source trains in each precision. On the same pools, half precision gives nearly float32's gradient."""
    for source, has_lora, half in product(("myopic", "model", "particles"), (True, False), ("bf16", "fp16")):
        settings: Json = {"sample_source": source, "save_strategy": "no", "per_device_train_batch_size": 8, half: True}
        loss = trainer_for(folder / "half", has_lora, **settings).train().training_loss
        print(f"{source}, {'LoRA' if has_lora else 'all weights'}, {half}: loss {loss:.3f}", flush=True)
    gradients = []
    for is_half in (False, True):
        settings = {"sample_source": "particles", "length_policy": "exact", "max_steps": 1, "bf16": is_half}
        trainer = trainer_for(folder / "gradient", **settings)
        assert trainer._batches.pool_maker is not None
        trainer._batches.pool_maker.precision = "either"  # so that the second run reads the first one's pools
        recorder = Gradient()
        trainer.add_callback(recorder)
        trainer.train()
        gradients.append(recorder.value)
    exact, rounded = gradients
    print(f"cosine of the bf16 and float32 gradients: {torch.cosine_similarity(exact, rounded, dim=0):.4f}")


def check_sharding(folder: Path, backend: str | None) -> None:
    """Over two epochs with a short step, a run resumed from its second step ends as the unbroken one does."""
    settings: Json = {"per_device_train_batch_size": 2, "max_steps": 6, "save_steps": 2, "ddp_backend": backend}
    unbroken = trainer_for(folder / "unbroken", **settings)
    unbroken.train()
    unbroken.save_model()
    weight = unbroken.model.get_input_embeddings().weight
    assert isinstance(weight, DTensor)
    resumed = trainer_for(folder / "resumed", score_cache_dir=str(folder / "unbroken"), **settings)
    resumed.train(str(folder / "unbroken/checkpoint-2"))
    resumed.save_model()
    if resumed.is_world_process_zero():
        first, second = (load_file(folder / name / "model.safetensors") for name in ("unbroken", "resumed"))
        start = load_file(folder / "unbroken/checkpoint-2/model.safetensors")
        gap, moved = (max(float((first[key] - other[key]).abs().max()) for key in first) for other in (second, start))
        logits = LHTSForCausalLM.from_pretrained(folder / "resumed")(torch.tensor([[3, 4]])).logits
        print(
            f"{unbroken.plan.source} on {unbroken.args.world_size} processes, {len(weight.to_local())} of "
            f"{len(weight)} rows each, {len(list((folder / 'unbroken/_pools').iterdir()))} pools. Weights moved "
            f"{moved:.1e}, and resuming changed them by {gap:.1e}. "
            f"Reloaded logits finite: {bool(logits.isfinite().all())}"
        )


def check_samplers() -> None:
    """In float32, one seed should give the CPU's replies. In bf16, they should have nearly the log p that it finds."""
    folder = RELEASES / "lhts-text8"
    texts = ["the first ", "in one nine ", "the city of ", "it is "] * 2
    on_cpu = LLM(LHTSForCausalLM.from_pretrained(folder))
    on_gpu = LLM(folder, dtype="float32")
    in_half = LLM(folder, dtype="bfloat16")
    prompts = [on_cpu.tokenize({"prompt": text}).tokens for text in texts]

    def error(replies: list[Reply]) -> float:
        scores = on_cpu.backend.score(prompts, [reply.tokens for reply in replies])
        return np.abs(np.array([reply.log_p for reply in replies]) - scores).max()

    for name in SAMPLERS:
        params = SamplingParams(sampler=name, max_new_tokens=24, seed=0, length_policy="exact")
        expected, found, rounded = (llm.generate(texts, params) for llm in (on_cpu, on_gpu, in_half))
        same = sum(first.tokens == second.tokens for first, second in zip(expected, found, strict=True))
        errors = f"{error(found):.1g} in float32, and {error(rounded):.1g} in bf16"
        print(f"{name}: {same} of {len(texts)} replies are equal. log p is off by {errors}.")


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def check_speed(rounds: int = 4) -> None:
    """Replies of 32 tokens beside stock `generate`, by turns, in bf16 at the size of SmolLM2-360M."""
    config = LlamaConfig(vocab_size=49152, num_key_value_heads=5, eos_token_id=None, **SMOLLM2_360M)
    with torch.device("cuda"):
        stock = LlamaForCausalLM(config).to(torch.bfloat16).eval()
    tokenizer = AutoTokenizer.from_pretrained(RELEASES / "lhts-smollm2-135m-instruct")
    llm = LLM(LHTSForCausalLM.from_base(stock), tokenizer=tokenizer, batch_size=128)
    rivals: dict[str, dict[str, Any]] = {"myopic": {"do_sample": True, "top_k": 0}, "search": {"num_beams": 4}}
    for count, (name, settings) in product((1, 32), rivals.items()):
        ids = torch.randint(100, config.vocab_size, (count, 48))
        ours = partial(
            llm.sample, [Prompt(row) for row in ids.tolist()], SamplingParams(sampler=name, max_new_tokens=32)
        )
        theirs = partial(stock.generate, ids.cuda(), max_new_tokens=32, **settings)
        times = np.array([(seconds(ours), seconds(theirs)) for _ in range(rounds + 1)])[1:]
        print(
            f"{name}, {count} prompts: {show(mean(times[:, 0] / times[:, 1]))} of {times[:, 1].mean():.2f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["samplers", "precisions", "speed", "sharding"])
    parser.add_argument("--backend", choices=["nccl", "gloo"])
    parser.add_argument("--output", type=Path, default=Path("outputs/check_gpu"))
    options = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {
        "samplers": check_samplers,
        "precisions": partial(check_precisions, options.output),
        "speed": check_speed,
        "sharding": partial(check_sharding, options.output, options.backend),
    }
    parts[options.part]()


if __name__ == "__main__":
    main()
