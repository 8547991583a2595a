"""From a saved folder to a release: checked, and with nothing in it but the model."""

import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..extras import import_extra
from ..hub.card import CARD_NAME, is_own_writing
from ..hub.tokenizers_by_name import own_tokenizer
from ..lm.load_base import find_tokenizer, load_causal_lm
from ..lm.model_network import Network
from ..model import LHTSForCausalLM, is_checkpoint, save_portable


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


def _write_release(folder: Path, release: Path) -> bool:
    """Returns whether the release got a card of ours."""
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no model: it has no config.json. Give a folder that was saved.")
    is_lhts = is_checkpoint(folder)
    model = LHTSForCausalLM.from_pretrained(folder) if is_lhts else load_causal_lm(str(folder))[0]
    tokenizer = own_tokenizer(model) if isinstance(model, LHTSForCausalLM) else find_tokenizer((str(folder), None))
    _check_generates(model, tokenizer, folder)
    if isinstance(model, LHTSForCausalLM):
        save_portable(model, release)
    else:
        model.save_pretrained(release)
    if tokenizer is not None:
        tokenizer.save_pretrained(release)
    return is_lhts


def prepare_release(folder: Path, release: Path) -> None:
    """Load a checkpoint, a folded export or a pipeline, try it, and save it afresh into the empty folder `release`."""
    is_pipeline = (folder / "model_index.json").is_file()
    has_card = (import_extra("paper.diffusion.publishing").write_release if is_pipeline else _write_release)(
        folder, release
    )
    for path in (*folder.glob("LICENSE*"), *folder.glob("NOTICE*"), folder / CARD_NAME):
        if path.is_file() and (path.name != CARD_NAME or not has_card or is_own_writing(path)):
            shutil.copyfile(path, release / path.name)
