"""A Trainer whose pushes load on any machine, and carry the model's own card."""

import shutil
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from transformers.trainer_utils import HubStrategy

from ..files import Json, write_text, writing_into
from ..hub.card import CARD_NAME, is_own_writing, name_repository
from ..hub.pushing import create_repository, explaining_hub_errors
from .durable import DurableTrainer

_METADATA = {"license": "license", "language": "language", "tags": "tags", "dataset_tags": "datasets"}


class HubTrainer(DurableTrainer):
    hub_model_id: str | None  # type: ignore[assignment]
    _also_pushed: tuple[str, ...] = ()  # patterns of what the model needs to load, and `Trainer` would not push

    def _render_card(self, metadata: Json) -> str:
        """Keep `metadata` with the model, and return its card."""
        raise NotImplementedError

    def _repository(self) -> str:
        return self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            token = token or self.args.hub_token
            private = self.args.hub_private_repo if private is None else private
            with explaining_hub_errors(self._repository(), token):
                self.hub_model_id = create_repository(HfApi(token=token), self._repository(), private)
            self.push_in_progress = None

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> CommitInfo:
        with explaining_hub_errors(self._repository(), token or self.args.hub_token):
            return super().push_to_hub(commit_message, blocking, token, *args, **kwargs)

    def create_model_card(self, **kwargs: Any) -> None:  # type: ignore[override]
        """Write the model's own card. It takes `license`, `language`, `tags` and `dataset_tags`."""
        given = {key: value for key, value in kwargs.items() if value}
        if ignored := sorted(set(given) - {*_METADATA, "model_name"}):
            warnings.warn(f"An LHTS card is written from the run, and does not use {ignored}.", stacklevel=2)
        if isinstance(given.get("tags"), str):
            given["tags"] = [given["tags"]]
        card = self._render_card({key: given[name] for name, key in _METADATA.items() if name in given}).encode()
        path = Path(self.args.output_dir, CARD_NAME)
        if self.is_world_process_zero() and not is_own_writing(path):
            write_text(path, (name_repository(card, self.hub_model_id) if self.hub_model_id else card).decode())

    def _push_checkpoint(self, checkpoint: Path) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != HubStrategy.END:
            self.create_model_card()
            for path in (checkpoint.parent / saved.name for saved in checkpoint.iterdir()):
                if path.is_symlink() and path.name != CARD_NAME:  # `Trainer` would write through it
                    path.unlink()
            with writing_into(checkpoint.parent) as scratch:
                for path in (path for pattern in self._also_pushed for path in checkpoint.glob(pattern)):
                    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, scratch / path.name)
        super()._push_checkpoint(checkpoint)
