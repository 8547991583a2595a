"""Time each feature through each interface, on a small input and on one ten times as large, beside stock if it has one.

Usage: python scripts/studies/benchmark_interfaces.py PROMPTS [--only TEXT]. PROMPTS is JSON Lines whose rows have one
user's message each, at least 320 of them. It prints the table of docs/results/speed.md.

The model is a random Llama of 2 layers with SmolLM2's tokenizer, so that our own work is not hidden behind the model's.
Times are CPU seconds on one thread, and leave out Python's start. Each case first runs on two prompts, to warm up.
"""

import argparse
import contextlib
import io
import json
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmark_decoding import CHAT_MODEL, cpu_seconds, no_reward
from peft import LoraConfig, get_peft_model
from scoreboard import read_rows
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    LlamaConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

from lhts_hf import LLM, LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments, SamplingParams
from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.cli.main import main as lhts

SIZES = (32, 320)
BATCH = 32
NEW_TOKENS = 24
Case = Callable[[list[str]], object]  # does its work on some prompts


class Interfaces:
    """The ways to run one saved model."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = str(folder / "model")
        self.tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
        sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
        config = LlamaConfig(vocab_size=len(self.tokenizer), num_attention_heads=4, pad_token_id=2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(self.name)
        self.tokenizer.save_pretrained(self.name)
        self.network: Any = AutoModelForCausalLM.from_pretrained(self.name)
        self.model = LHTSForCausalLM.from_base(self.name)
        self.llm = LLM(self.name, batch_size=BATCH)

    def chat(self, prompts: list[str], **settings: Any) -> object:
        return self.llm.chat(prompts, SamplingParams(max_new_tokens=NEW_TOKENS, seed=0, **settings))

    def generate(self, model: Any, prompts: list[str], **settings: Any) -> None:
        """Do what a user of `generate` has to: apply the template, run batches of as many rows, and decode them."""
        size = BATCH // (settings.get("num_beams") or settings.get("num_particles") or 1)
        for begin in range(0, len(prompts), size):
            chats = [[{"role": "user", "content": text}] for text in prompts[begin : begin + size]]
            inputs: Any = self.tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            self.tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=NEW_TOKENS, **settings))

    def stock_script(self, prompts: list[str]) -> None:
        AutoTokenizer.from_pretrained(self.name)
        self.generate(AutoModelForCausalLM.from_pretrained(self.name), prompts, do_sample=False)

    def train(self, prompts: list[str], column: str | None) -> None:
        """Train LoRA for one epoch, with `LHTSTrainer` on this column, or with a stock `Trainer` on the texts."""
        lora = LoraConfig(r=8, target_modules="all-linear")
        network: Any = AutoModelForCausalLM.from_pretrained(self.name)
        settings: dict[str, Any] = {"output_dir": tempfile.mkdtemp(dir=self.folder), "num_train_epochs": 1}
        settings |= {"per_device_train_batch_size": 8, "save_strategy": "no", "use_cpu": True}
        if column is None:
            collator = DataCollatorForLanguageModeling(self.tokenizer, mlm=False)
            encoded = [self.tokenizer(text) for text in prompts]
            Trainer(get_peft_model(network, lora), TrainingArguments(**settings), collator, encoded).train()
        else:
            args = LHTSTrainingArguments(**settings, max_new_tokens=NEW_TOKENS)
            rows = [{column: text} for text in prompts]
            LHTSTrainer(network, args, None, rows, processing_class=self.tokenizer, peft_config=lora).train()

    def command(self, prompts: list[str], words: str) -> None:
        """Run `lhts` with these words, in which DATA, OUT, MODEL and TRAINED stand for paths."""
        own = Path(tempfile.mkdtemp(dir=self.folder))
        rows = [json.dumps({"question": text, "answer": "7"}) for text in prompts]
        (own / "data.jsonl").write_text("\n".join(rows), encoding="utf-8")
        paths = {"DATA": own / "data.jsonl", **{name: own / name for name in ("OUT", "OUT.json", "OUT.jsonl")}}
        paths |= {"MODEL": Path(self.name), "TRAINED": self.folder / "trained"}
        lhts([str(paths.get(word, word)) for word in words.split()])

    def cases(self) -> dict[str, tuple[Case, Case | None]]:
        """Return our way and the stock way, if there is one, of doing each thing."""
        stock, own = partial(self.generate, self.network), partial(self.generate, self.model)
        sample = {"do_sample": True, "top_k": 0, "temperature": 0.7}
        filters: dict[str, Any] = {"top_p": 0.9, "repetition_penalty": 1.2}
        myopic = partial(self.chat, sampler="myopic", temperature=0.7)
        greedy = partial(self.chat, sampler="greedy")
        stock_greedy, stock_beams = partial(stock, do_sample=False), partial(stock, do_sample=False, num_beams=4)
        asked = f"--dataset DATA --max_new_tokens {NEW_TOKENS}"
        trained = "--model TRAINED --long_horizon_temperature 0.5"
        commands = {
            "generate": f"generate --model MODEL {asked} --sampler greedy --batch_size {BATCH} --output OUT.jsonl",
            "evaluate task": f"evaluate task --model MODEL {asked} --samplers greedy search --output OUT.json",
            "train": f"train --model MODEL {asked} --sample_source model --num_train_epochs 1 --output_dir OUT",
            "evaluate": f"evaluate {trained} {asked} --limit 1000 --output OUT.json",
            "export": f"export {trained} --dataset DATA --output OUT --max_loss 99",
        }
        return {
            "`LLM`: greedy": (greedy, stock_greedy),
            "`LLM`: sampling": (myopic, partial(stock, **sample)),
            "`LLM`: top-p and a penalty": (partial(myopic, **filters), partial(stock, **sample, **filters)),
            "`LLM`: a stop string": (
                partial(greedy, stop="Q:"),
                partial(stock_greedy, stop_strings="Q:", tokenizer=self.tokenizer),
            ),
            "`LLM`: logprobs": (partial(greedy, logprobs=5), None),
            "`LLM`: a schema": (partial(greedy, json_schema={"type": "string", "minLength": 400}), None),
            "`LLM`: beam search": (partial(self.chat, sampler="beam"), stock_beams),
            "`LLM`: the search": (partial(self.chat, sampler="search"), None),
            "`LLM`: the search with a reward": (partial(self.chat, sampler="search", reward=no_reward), None),
            "`LLM`: 4 particles": (partial(self.chat, sampler="particles"), None),
            "`generate`: greedy": (partial(own, do_sample=False), stock_greedy),
            "`generate`: 4 particles": (partial(own, num_particles=4), None),
            "`LHTSTrainer`: texts": (partial(self.train, column="text"), partial(self.train, column=None)),
            "`LHTSTrainer`: prompts": (partial(self.train, column="prompt"), None),
            **{
                f"`lhts {name}`": (
                    partial(self.command, words=words),
                    self.stock_script if name == "generate" else None,
                )
                for name, words in commands.items()
            },
        }


def quiet_seconds(case: Case, prompts: list[str]) -> float:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return cpu_seconds(partial(case, prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--only", default="", help="Run only the cases whose names hold this text.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    reuse_freed_memory()
    warnings.simplefilter("ignore")
    set_seed(0)
    prompts = [row["messages"][0]["content"] for row in read_rows(options.prompts)]
    with tempfile.TemporaryDirectory() as folder:
        interfaces = Interfaces(Path(folder))
        training = "train --model MODEL --dataset DATA --sample_source model --max_steps 1 --output_dir TRAINED"
        quiet_seconds(partial(interfaces.command, words=training), prompts[:8])
        print("| |" + "".join(f" Seconds, {size} prompts | Ratio to stock |" for size in SIZES))
        for name, (own, stock) in interfaces.cases().items():
            if options.only in name:
                times = [[quiet_seconds(case, prompts[:size]) for case in (own, stock) if case] for size in (2, *SIZES)]
                cells = [f"{both[0]:.2f} | {f'{both[0] / both[1]:.2f}' if stock else ''}" for both in times[1:]]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
