"""Preparing a saved folder for the Hub: checking that it works, and leaving out what is not the model."""

import re
import shutil
from pathlib import Path

import torch
from peft import PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..extras import import_extra
from ..hub.card import CARD_NAME, hub_id, is_own_writing
from ..hub.stock_files import save_stock_model, save_tokenizer
from ..hub.tokenizers_by_name import own_tokenizer
from ..lm.load_base import damaged, explaining_damage, find_tokenizer, load_causal_lm
from ..lm.model_network import Network
from ..model import LHTSForCausalLM, is_checkpoint, save_portable
from .commands import GGUF_ADAPTER, GGUF_BASE, MODELFILE
from .lora_updates import load_peft_adapter


def _check_generates(model: LHTSForCausalLM | Network, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    size = model.get_input_embeddings().weight.shape[0]
    ids = [0, *(tokenizer("a test", add_special_tokens=False).input_ids[:2] if tokenizer else [])]
    if max(ids) >= size:
        raise ValueError(f"The tokenizer in {folder} gives ids beyond the model's {size}. Save the model's own there.")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ValueError(f"Some weights in {folder} are not finite. Publish an earlier checkpoint.")
    settings = GenerationConfig(max_new_tokens=2, do_sample=True, pad_token_id=0)
    if isinstance(model, LHTSForCausalLM):
        model.reference()  # particles need it
        settings.long_horizon_temperature = (model.config.trained_temperatures or [1.0])[0]  # type: ignore[attr-defined]
    try:
        model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), generation_config=settings)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{folder} loads but does not generate: {error}. Save the model again.") from error


def _write_model(folder: Path, release: Path) -> bool:
    """Load a checkpoint or a whole stock model, and save it afresh. Returns whether that wrote a new card."""
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no model: it has no config.json. Give a folder that was saved.")
    is_lhts = is_checkpoint(folder)
    model = LHTSForCausalLM.from_pretrained(folder) if is_lhts else load_causal_lm(str(folder))[0]
    tokenizer = own_tokenizer(model) if isinstance(model, LHTSForCausalLM) else find_tokenizer((str(folder), None))
    _check_generates(model, tokenizer, folder)
    if isinstance(model, LHTSForCausalLM):
        save_portable(model, release)
        if tokenizer is not None:
            tokenizer.save_pretrained(release)
    else:
        save_stock_model(model, release)
        for name in tokenizer.save_pretrained(release) if tokenizer else ():
            # The folder's own files have the keys for llama.cpp and older transformers, which saving would drop.
            if (original := folder / Path(name).relative_to(release)).is_file():
                shutil.copyfile(original, name)
    return is_lhts


def _write_adapter(folder: Path, release: Path) -> None:
    with explaining_damage(folder):
        config = PeftConfig.from_pretrained(str(folder))
        if not hub_id(config.base_model_name_or_path):
            raise ValueError(
                f"The base model of {folder} is a folder of this machine, so nobody else could load the adapter. "
                "Publish the checkpoint, which takes its base model along."
            )
        model = load_causal_lm(str(config.base_model_name_or_path), revision=config.revision)[0]
        if not (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
            raise damaged(folder, f"it has no {SAFETENSORS_WEIGHTS_NAME}")
        load_peft_adapter(folder, model)
    tokenizer = find_tokenizer((str(folder), None))
    _check_generates(model, tokenizer, folder)
    for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME):
        shutil.copyfile(folder / name, release / name)
    if tokenizer is not None:
        save_tokenizer(tokenizer, release)


def _write_gguf_adapter(folder: Path, release: Path) -> None:
    import_extra("release.gguf_adapter").check_gguf_adapter(folder / GGUF_ADAPTER)
    shutil.copyfile(folder / GGUF_ADAPTER, release / GGUF_ADAPTER)
    if (folder / MODELFILE).is_file():
        text = (folder / MODELFILE).read_text(encoding="utf-8")
        portable = re.sub(r'\AFROM "(/|\w:).*', f'FROM "./{GGUF_BASE}"', text)  # and not a path of this machine
        (release / MODELFILE).write_text(portable, encoding="utf-8")


def prepare_release(folder: Path, release: Path) -> None:
    """Check a checkpoint, an export or a diffusion pipeline, and put only its own files in the empty `release`."""
    has_card = False
    if (folder / "model_index.json").is_file():
        has_card = import_extra("paper.diffusion.publishing").write_release(folder, release)
    elif (folder / GGUF_ADAPTER).is_file():
        _write_gguf_adapter(folder, release)
    elif (folder / CONFIG_NAME).is_file() and not (folder / "config.json").is_file():
        _write_adapter(folder, release)
    else:
        has_card = _write_model(folder, release)
    for path in (*folder.glob("LICENSE*"), *folder.glob("NOTICE*"), folder / CARD_NAME):
        if path.is_file() and (path.name != CARD_NAME or not has_card or is_own_writing(path)):
            shutil.copyfile(path, release / path.name)
