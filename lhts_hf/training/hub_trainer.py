"""A Trainer whose pushes load on any machine, and carry the model's own card."""

import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from ..hub.card import CARD_NAME, is_own_writing, name_repository
from ..hub.pushing import create_repository, explaining_hub_errors

_METADATA = {"license": "license", "language": "language", "tags": "tags", "dataset_tags": "datasets"}


class HubTrainer(Trainer):
    args: Any
    model: Any
    hub_model_id: Any

    def _render_card(self, metadata: dict[str, Any]) -> str:
        """Keep `metadata` with the model, and return its card."""
        raise NotImplementedError

    def _copy_for_push(self, checkpoint: Path) -> None:
        """Copy to the checkpoint's parent what the model needs and `Trainer` would not push."""
        raise NotImplementedError

    def _repository(self) -> str:
        return self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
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
        given = {key: value for key, value in metadata.items() if value}
        if ignored := sorted(set(given) - {*_METADATA, "model_name"}):
            warnings.warn(f"An LHTS card is written from the run, and does not use {ignored}.", stacklevel=2)
        if isinstance(given.get("tags"), str):
            given["tags"] = [given["tags"]]
        card = self._render_card({key: given[name] for name, key in _METADATA.items() if name in given}).encode()
        path = Path(self.args.output_dir, CARD_NAME)
        if self.is_world_process_zero() and not is_own_writing(path):
            path.write_bytes(name_repository(card, self.hub_model_id) if self.hub_model_id else card)

    def _push_checkpoint(self, checkpoint: Path) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != HubStrategy.END:
            self.create_model_card()
            self._copy_for_push(checkpoint)
        self._push_from_checkpoint(str(checkpoint))
