"""The README's picture: a tiny model with three equally likely answers, under each kind of temperature."""

import sys
import tempfile
from typing import Any

import torch
from matplotlib.figure import Figure
from peft import LoraConfig
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

from lhts_hf import LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments

WORDS = ["<start>", "tap", "close", "open", "cabinet", "door"]
CHANCES = {"tap cabinet": 0.3, "tap door": 0.3, "close door": 0.3, "open cabinet": 0.05, "open door": 0.05}
IDS = torch.tensor([[0, *map(WORDS.index, answer.split())] for answer in CHANCES])
T = 0.25


def log_probs(model: Any, myopic_temperature: float = 1, **options: Any) -> torch.Tensor:
    steps = (model(IDS, **options).logits[:, :-1] / myopic_temperature).log_softmax(-1)
    return steps.gather(2, IDS[:, 1:, None]).sum((1, 2))


def fit_base() -> Any:
    sizes: Any = {"vocab_size": len(WORDS), "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
    base = GPT2LMHeadModel(GPT2Config(**sizes, n_positions=3, bos_token_id=0, eos_token_id=None)).eval()
    optimizer = torch.optim.Adam(base.parameters(), 1e-2)
    for _ in range(300):
        optimizer.zero_grad()
        (-log_probs(base) @ torch.tensor(list(CHANCES.values()))).backward()
        optimizer.step()
    return base


def main() -> None:
    set_seed(0)
    base = fit_base()
    panels = {"the base model": log_probs(base), f"ordinary temperature {T}": log_probs(base, T)}
    model = LHTSForCausalLM.from_base(base)
    lora = LoraConfig(r=2, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder:
        settings: Any = {"max_steps": 200, "per_device_train_batch_size": 256, "learning_rate": 1e-2, "use_cpu": True}
        args = LHTSTrainingArguments(folder, temperatures=[T, 0.5], max_new_tokens=2, save_strategy="no", **settings)
        LHTSTrainer(model, args, peft_config=lora).train()
    panels[f"long horizon temperature {T}"] = log_probs(model.eval(), long_horizon_temperature=T)
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    colors = ("#777777", "#0072b2", "#d55e00")
    for axes, (title, values), color in zip(figure.subplots(1, 3, sharey=True), panels.items(), colors, strict=True):
        axes.bar_label(axes.barh(list(CHANCES), values.detach().exp(), color=color), fmt="%.2f", padding=3)
        axes.set(title=title, xlim=(0, 0.58), xticks=[], ylim=(len(CHANCES) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "three_answers.png", dpi=100)


if __name__ == "__main__":
    main()
