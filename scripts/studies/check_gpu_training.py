"""What only a GPU can check of training, on a small random model: half precision, and FSDP with stored pools.

Run it plainly for the first. For the second: accelerate launch --config_file scripts/accelerate/fsdp.yaml THIS --fsdp
With --backend gloo, several processes can share one GPU.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback

from lhts_hf import LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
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
        settings = {"sample_source": source, "save_strategy": "no", "per_device_train_batch_size": 8, half: True}
        loss = trainer_for(folder / "half", has_lora, **settings).train().training_loss
        print(f"RESULT {source}, {'LoRA' if has_lora else 'all weights'}, {half}: loss {loss:.3f}", flush=True)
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
    print(f"RESULT cosine of the bf16 and float32 gradients: {torch.cosine_similarity(*gradients, dim=0):.4f}")


def check_sharding(folder: Path, backend: str | None) -> None:
    """Over two epochs with a short step, a run resumed from its second step ends as the unbroken one does."""
    settings = {"per_device_train_batch_size": 2, "max_steps": 6, "save_steps": 2, "ddp_backend": backend}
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
            f"RESULT {unbroken.plan.source} on {unbroken.args.world_size} processes, {len(weight.to_local())} of "
            f"{len(weight)} rows each, {len(list((folder / 'unbroken/_pools').iterdir()))} pools. Weights moved "
            f"{moved:.1e}, and resuming changed them by {gap:.1e}. "
            f"Reloaded logits finite: {bool(logits.isfinite().all())}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--backend", choices=["nccl", "gloo"])
    parser.add_argument("--output", type=Path, default=Path("outputs/check_gpu_training"))
    options = parser.parse_args()
    if options.fsdp:
        check_sharding(options.output, options.backend)
    else:
        check_precisions(options.output)
