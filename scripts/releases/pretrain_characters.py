"""Train a character transformer from scratch on text8, and report its bits per character. A rerun resumes."""

import argparse
import json
import math
import string
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.core.intervals import mean, show

START = "<s>"
SYMBOLS = [START, " ", *string.ascii_lowercase]


def character_tokenizer() -> PreTrainedTokenizerFast:
    """text8's 27 symbols and a start token. Letters are lowered, and anything else becomes a space."""
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(SYMBOLS)}, [], unk_token=" "))
    core.normalizer = normalizers.Lowercase()
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=START)


class Windows(torch.utils.data.Dataset):
    """The start token and `length` - 1 characters. With `cropped`, each is cut at a new random place every time."""

    def __init__(self, path: Path, length: int, cropped: bool) -> None:
        text = path.read_text(encoding="utf-8").strip("\n")
        if strange := set(text) - set(SYMBOLS):
            raise SystemExit(f"{path} is not text8: it holds {sorted(strange)[:5]}. Give only a to z and spaces.")
        table = bytes.maketrans("".join(SYMBOLS[1:]).encode(), bytes(range(1, len(SYMBOLS))))
        self.ids = torch.frombuffer(bytearray(text.encode().translate(table)), dtype=torch.uint8)
        self.width = length - 1
        self.cropped = cropped

    def __len__(self) -> int:
        return len(self.ids) // self.width

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        begin = index * self.width + (int(torch.randint(self.width, ())) if self.cropped else 0)
        ids = torch.nn.functional.pad(self.ids[min(begin, len(self.ids) - self.width) :][: self.width].long(), (1, 0))
        return {"input_ids": ids, "labels": ids}


@torch.no_grad()
def bits_per_character(model: Any, windows: Windows) -> Any:
    """Over windows that do not overlap, so that each starts with no context. The interval is over windows."""
    bits = []
    for batch in torch.utils.data.DataLoader(windows, 32):
        ids = batch["input_ids"].to(model.device)
        losses = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
        bits.append(losses.mean(1).cpu() / math.log(2))
    return mean(torch.cat(bits).double().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="A YAML file with `model`, a config, and `training`, the Trainer's arguments.")
    parser.add_argument("data", type=Path, help="A folder with train.txt and test.txt.")
    options = parser.parse_args()
    recipe = yaml.safe_load(Path(options.recipe).read_bytes())
    args = TrainingArguments(**recipe["training"])
    if args.device.type == "cpu":
        reuse_freed_memory()
    set_seed(args.seed)
    tokens: Any = {"vocab_size": len(SYMBOLS), "bos_token_id": 0, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**recipe["model"], **tokens))
    length = model.config.max_position_embeddings
    train, test = (Windows(options.data / f"{name}.txt", length, name == "train") for name in ("train", "test"))
    trainer = Trainer(model, args, default_data_collator, train, processing_class=character_tokenizer())
    folder = Path(str(args.output_dir))
    trainer.train(get_last_checkpoint(folder) if folder.is_dir() else None)
    model.config.use_cache = True  # the Trainer switches it off
    trainer.save_model()
    if trainer.is_world_process_zero():
        bits = bits_per_character(model.eval(), test)
        (folder / "bits_per_character.json").write_text(json.dumps(bits))
        print(f"{model.num_parameters():,} parameters, {show(bits, 3)} bits per character on test.txt")


if __name__ == "__main__":
    main()
