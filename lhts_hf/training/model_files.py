"""What saving, loading and pushing need for an `LHTSForCausalLM`."""

import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers.utils import SAFE_WEIGHTS_NAME

from ..hub.card import render_card
from ..lm.base_models import REFERENCE_FOLDER
from ..model import embed_base
from .durable import DurableTrainer


class LanguageModelTrainer(DurableTrainer):
    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        embed_base(self.model)
        super().init_hf_repo(token, private)

    def _render_card(self, metadata: dict[str, Any]) -> str:
        config = self.model.config
        config.card = {**(config.card or {}), **metadata}
        return render_card(config)

    def _copy_for_push(self, checkpoint: Path) -> None:
        """The Trainer pushes the weights and the config. They load only with the model's code and an unnamed p."""
        for path in checkpoint.glob("*.py"):
            shutil.copy(path, checkpoint.parent)
        if (checkpoint / REFERENCE_FOLDER).exists():
            shutil.copytree(checkpoint / REFERENCE_FOLDER, checkpoint.parent / REFERENCE_FOLDER, dirs_exist_ok=True)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled:
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.model.config.adapter is not None:
            weights = load_file(Path(resume_from_checkpoint, SAFE_WEIGHTS_NAME))
        else:  # `from_pretrained` knows the names that some families are saved under
            weights = type(self.model).from_pretrained(resume_from_checkpoint).state_dict()
        self.model.load_state_dict(weights, strict=self.model.config.adapter is None)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))
