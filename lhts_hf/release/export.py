"""Writing a checkpoint as a folder that needs no other."""

import json
import warnings
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from ..hub.card import CARD_NAME, Folded, render_card
from ..hub.prefix_token import with_prefix_token
from ..hub.staging import staged
from ..hub.tokenizers_by_name import own_tokenizer
from ..lm.configuration import LHTSConfig
from ..lm.generate_options import warn_about_training
from ..lm.load_start_token import sample_chat
from ..model import LHTSForCausalLM, save_portable
from .folding import fold


def _is_for_chats(config: LHTSConfig, tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Whether only the chat template inserts the prefix, so that a chat that is rendered and then encoded has one."""
    if tokenizer is None or not tokenizer.chat_template:
        return False
    was_trained_on_text = config.trained_temperatures is not None and not (config.card or {}).get("chat")
    return config.start_token_id is None or not (was_trained_on_text or tokenizer.encode(""))


def _set_add_bos_token(folder: Path, value: bool) -> None:
    """llama.cpp reads this from the file. transformers neither writes it nor acts on it."""
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "add_bos_token": value}, indent=2), encoding="utf-8")


def _export_folded(
    model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase | None, folder: Path, folded: Folded, dtype: str
) -> None:
    config = model.config
    temperature, for_chats, for_llama_cpp = folded
    warn_about_training(config, torch.tensor([temperature]))
    first = next(iter(config.start_tokens or sample_chat(tokenizer)), None)
    stock = fold(model, temperature, first, quantizable=for_llama_cpp).to(getattr(torch, dtype))
    if tokenizer is not None and first is not None:
        # llama.cpp's converter knows a tokenizer by what it encodes a sample as, which must stay as in the base.
        on_encode = bool(tokenizer.encode("")) if for_llama_cpp else not for_chats
        replaces = config.start_token_id is None
        tokenizer = with_prefix_token(
            tokenizer, first, stock.config.bos_token_id, on_encode=on_encode and not replaces, replaces=replaces
        )
    with staged(folder) as temporary:
        stock.save_pretrained(temporary)
        (temporary / CARD_NAME).write_text(render_card(config, folded), encoding="utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
        if for_llama_cpp:
            _set_add_bos_token(temporary, config.start_token_id is not None)


def export(name: str, folder: Path, temperature: float | None, dtype: str | None, target: str = "transformers") -> None:
    """With no `temperature`, the checkpoint with its base model inside. With one, a stock model for that T."""
    model = LHTSForCausalLM.from_pretrained(name, **({} if temperature is None else {"dtype": "float32"}))
    tokenizer = own_tokenizer(model)
    if tokenizer is None and target == "llama.cpp":
        raise ValueError(f"{name} has no tokenizer, and llama.cpp needs one. Save it there with `save_pretrained`.")
    if tokenizer is None:
        warnings.warn(f"{name} has no tokenizer, so the export has none.", stacklevel=2)
    if temperature is not None:
        folded = Folded(temperature, _is_for_chats(model.config, tokenizer), target == "llama.cpp")
        return _export_folded(model, tokenizer, folder, folded, dtype or "float32")
    with staged(folder) as temporary:
        save_portable(model, temporary, with_base=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
