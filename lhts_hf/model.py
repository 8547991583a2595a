"""The public model: the one that checkpoints carry, with a card, safe saving and pushing."""

import os
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import AutoConfig, AutoModelForCausalLM

from .hub.card import CARD_NAME, hub_base, render_card
from .hub.pushing import require_token, upload
from .hub.staging import staged
from .hub.tokenizers_by_name import own_tokenizer
from .lm import modeling
from .lm.configuration import LHTSConfig
from .lm.load_base import COPIED_BASE
from .lm.load_checkpoints import location_options, read_config


class LHTSForCausalLM(modeling.LHTSForCausalLM):
    """Wraps a causal LM p as q_T, which is trained toward p^(1/T) over whole sequences.

    Make one with `from_base`, or load one with `from_pretrained`.
    """

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save the model with its code and its card. A failure leaves the folder as it was."""
        if is_main_process:
            with staged(save_directory) as folder:
                super().save_pretrained(folder, True, *args, **kwargs)
                (folder / CARD_NAME).write_text(render_card(self.config), encoding="utf-8")

    def push_to_hub(  # type: ignore[override]
        self, repo_id: str, *, max_shard_size: int | str = "50GB", tags: str | list[str] | None = None, **kwargs: Any
    ) -> CommitInfo:
        """Upload the model with its code, its card and any tokenizer that it knows, with the usual options."""
        require_token(repo_id, kwargs.get("token"))
        tags = [tags] if isinstance(tags, str) else tags or []
        with tempfile.TemporaryDirectory() as folder:
            if (tokenizer := own_tokenizer(self)) is not None:
                tokenizer.save_pretrained(folder)
            save_portable(self, Path(folder), tags=tags, max_shard_size=max_shard_size)
            return upload(Path(folder), repo_id, **kwargs)


def embed_base(model: LHTSForCausalLM, always: bool = False) -> None:
    """From now on save p inside the checkpoint: if it is a local folder that others could not load, or `always`."""
    config = model.config
    if copied := (config.card or {}).get(COPIED_BASE):
        if not always:
            raise PermissionError(
                f"This model holds a copy of the weights of {copied}, since it could not refer to them by name, so "
                "nothing was uploaded. If you may share them, save the model, run `lhts export` and publish that."
            )
        config.card = {key: value for key, value in (config.card or {}).items() if key != COPIED_BASE}
        config.card["base_model"] = copied
    name = config.base_model_name_or_path
    if not name or not (always or os.path.isabs(name)):
        return
    if config.kind == "full":
        model.reference()  # loads p while its name is known
    if base := hub_base(config):
        config.card = {**(config.card or {}), "base_model": base}
    config.base_model_name_or_path = None
    config.base_model_revision = None
    config.text_config.name_or_path = base or ""


def save_portable(
    model: LHTSForCausalLM, folder: Path, with_base: bool = False, tags: list[str] | None = None, **kwargs: Any
) -> None:
    """Save a copy that loads on any machine. The model is left as it was."""
    config = model.config
    kept = {key: getattr(config, key) for key in ("base_model_name_or_path", "base_model_revision", "card")}
    try:
        embed_base(model, always=with_base)
        if tags := [*(tags or []), *(model.model_tags or [])]:
            card = config.card or {}
            config.card = {**card, "tags": [*card.get("tags", []), *tags]}
        model.save_pretrained(folder, **kwargs)
    finally:
        config.update(kept)


def is_checkpoint(name: str | os.PathLike[str], **kwargs: Any) -> bool:
    return read_config(name, **location_options(kwargs)).get("model_type") == LHTSConfig.model_type


def load_model(name: str | os.PathLike[str], **kwargs: Any) -> LHTSForCausalLM:
    """A checkpoint as it was saved, or a stock model wrapped and untrained."""
    if is_checkpoint(name, **kwargs):
        return LHTSForCausalLM.from_pretrained(name, **kwargs)
    return LHTSForCausalLM.from_base(name, **kwargs)


AutoConfig.register(LHTSConfig.model_type, LHTSConfig, exist_ok=True)
AutoModelForCausalLM.register(LHTSConfig, LHTSForCausalLM, exist_ok=True)
