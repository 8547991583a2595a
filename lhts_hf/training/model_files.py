"""What saving, loading and pushing need for an `LHTSForCausalLM`."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn
from transformers.utils import SAFE_WEIGHTS_NAME

from ..files import Json
from ..hub.card import render_card
from ..lm.load_base import REFERENCE_FOLDER
from ..model import embed_base
from .hub_trainer import HubTrainer


class LanguageModelTrainer(HubTrainer):
    _also_pushed = ("*.py", REFERENCE_FOLDER)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        embed_base(self.model)
        super().init_hf_repo(token, private)

    def _render_card(self, metadata: Json) -> str:
        config = self.model.config
        config.card = {**(config.card or {}), **metadata}
        return render_card(config)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.model.config.kind == "adapter":
            weights = load_file(Path(resume_from_checkpoint, SAFE_WEIGHTS_NAME))
        else:  # `from_pretrained` knows the names that some families are saved under
            weights = type(self.model).from_pretrained(resume_from_checkpoint).state_dict()
        self.model.load_state_dict(weights, strict=self.model.config.kind != "adapter")

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))
