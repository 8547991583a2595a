"""A Trainer whose pushes load on any machine, and carry the model's own card."""

import shutil
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from ..lm.base_models import REFERENCE_FOLDER
from ..lm.card import CARD_NAME, is_own_writing, name_repository, render_card
from ..lm.pushing import create_repository, explaining_hub_errors

_METADATA = {"license": "license", "language": "language", "tags": "tags", "dataset_tags": "datasets"}


class HubTrainer(Trainer):
    args: Any
    model: Any
    hub_model_id: Any

    def _repository(self) -> str:
        return self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self.model._carry_base()
        if self.is_world_process_zero():
            token, private = token or self.args.hub_token, self.args.hub_private_repo if private is None else private
            with explaining_hub_errors(self._repository(), token):
                self.hub_model_id = create_repository(HfApi(token=token), self._repository(), private)
            self.push_in_progress = None

    def push_to_hub(
        self, commit_message: Any = "End of training", blocking: bool = True, token: Any = None, *args: Any, **rest: Any
    ) -> Any:
        with explaining_hub_errors(self._repository(), token or self.args.hub_token):
            return super().push_to_hub(commit_message, blocking, token, *args, **rest)

    def create_model_card(self, **metadata: Any) -> None:  # type: ignore[override]
        """Write the model's own card. It takes `license`, `language`, `tags` and `dataset_tags`."""
        given, config = {key: value for key, value in metadata.items() if value}, self.model.config
        if ignored := sorted(set(given) - {*_METADATA, "model_name"}):
            warnings.warn(f"An LHTS card is written from the run, and does not use {ignored}.", stacklevel=2)
        if isinstance(given.get("tags"), str):
            given["tags"] = [given["tags"]]
        config.card = {**(config.card or {}), **{key: given[name] for name, key in _METADATA.items() if name in given}}
        path = Path(self.args.output_dir, CARD_NAME)
        if self.is_world_process_zero() and not is_own_writing(path):
            card = render_card(config).encode()
            path.write_bytes(name_repository(card, self.hub_model_id) if self.hub_model_id else card)

    def _push_with_code(self, checkpoint: Path) -> None:
        """The Trainer pushes the weights and the config. They load only with the model's code and an unnamed p."""
        if self.is_world_process_zero() and self.args.hub_strategy != HubStrategy.END:
            self.create_model_card()
            for path in checkpoint.glob("*.py"):
                shutil.copy(path, checkpoint.parent)
            if (checkpoint / REFERENCE_FOLDER).exists():
                shutil.copytree(checkpoint / REFERENCE_FOLDER, checkpoint.parent / REFERENCE_FOLDER, dirs_exist_ok=True)
        self._push_from_checkpoint(str(checkpoint))
