"""Writing a checkpoint as a folder that needs no other."""

import warnings
from pathlib import Path

import torch

from ..hub.card import CARD_NAME, render_card
from ..hub.prefix_token import with_prefix_token
from ..hub.staging import staged
from ..hub.tokenizers_by_name import own_tokenizer
from ..lm.generation_options import warn_about_training
from ..model import LHTSForCausalLM, save_portable
from .folding import fold


def export(name: str, folder: Path, temperature: float | None, dtype: str | None) -> None:
    """With no `temperature`, the checkpoint with its base model inside. With one, a stock model for that T."""
    model = LHTSForCausalLM.from_pretrained(name, **({} if temperature is None else {"dtype": "float32"}))
    tokenizer = own_tokenizer(model)
    stock = None
    if tokenizer is None:
        warnings.warn(f"{name} has no tokenizer, so the export has none.", stacklevel=2)
    if temperature is not None:
        warn_about_training(model.config, torch.tensor([temperature]))
        stock = fold(model, temperature).to(getattr(torch, dtype or "float32"))
        if tokenizer is not None:
            tokenizer = with_prefix_token(tokenizer, model.config.start_token_id, stock.config.bos_token_id)
    with staged(folder) as temporary:
        if stock is None:
            save_portable(model, temporary, with_base=True)
        else:
            stock.save_pretrained(temporary)
            (temporary / CARD_NAME).write_text(render_card(model.config, temperature), encoding="utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
