"""Saving and loading full and adapter checkpoints. docs/checkpoints.md describes the format."""

import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitInfo
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from ..backends.torch.probes import examine
from ..hub.card import CARD_NAME, copy_card, hub_base, render_card
from ..hub.guard import protecting
from ..hub.pushing import check_works_without_base, release_of, require_token, upload
from ..hub.saved_model import CARD_PLOTS
from ..hub.staging import staged
from ..model.configuration import FORMAT_VERSION, LHTSConfig
from ..model.frozen_updates import attach_updates, frozen_updates
from ..model.loading import (
    ACCESS_OPTIONS,
    ModelOrName,
    Origin,
    access_options,
    bars_if_slow,
    base_weights,
    damaged,
    explaining_damage,
    find_tokenizer,
    folders_of,
    inside,
    is_adapter_weight,
    keep_4bit_layout,
    load_user_adapter,
    location_options,
    refuse_other_engines,
)
from ..model.network import Network
from ..model.placement import DeviceMap, inner_device_map
from ..model.policy import Policy
from ..model.reference import REFERENCE_FOLDER, check_reloadable, holds_reference, load_base
from ..model.temperatures import as_temperatures
from ..model.user_adapter import (
    BASE_ADAPTER_FOLDER,
    UserAdapter,
    load_updates,
    save_portable_tokenizer,
    save_updates,
    set_adapter_of,
)
from .generation import OWN_OPTIONS
from .shipped_code import AUTO_MAP, CODE_NAME, shipped_code

_AUTO_CLASS_OPTIONS = ("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision")


def is_trained_by_adapter(name: str) -> bool:
    """Return whether an adapter checkpoint holds this entry of the state dict."""
    return is_adapter_weight(name) or not name.startswith("language_model.")


@contextmanager
def saving_on_any_rank(model: nn.Module) -> Iterator[None]:
    """Let this process write the model's weights. transformers would leave a second machine's checkpoint without."""
    vars(model)["should_save_on_this_rank"] = lambda is_main_process: is_main_process
    try:
        yield
    finally:
        del vars(model)["should_save_on_this_rank"]


def read_config(name: str | os.PathLike[str], **kwargs: Any) -> dict[str, Any]:
    """Return what any model's config.json holds, or {} if it has none."""
    refuse_other_engines(name)
    with explaining_damage(name):
        return {**PreTrainedConfig.get_config_dict(name, **kwargs)[0]}


def _reference_placement(device_map: DeviceMap, offload_folder: str | None) -> Origin:
    """Return the options that place a full finetune's p like its q, without overwriting q's offloaded weights."""
    folder = offload_folder and os.path.join(offload_folder, REFERENCE_FOLDER)
    return {"device_map": inner_device_map(device_map, "language_model"), "offload_folder": folder}


class LHTSPreTrainedModel(PreTrainedModel):
    """The part of `LHTSForCausalLM` that loads, saves and uploads."""

    config_class = LHTSConfig
    config: LHTSConfig
    language_model: Network
    origin: Origin  # where the checkpoint was loaded from. After `from_base`, only how to reach the Hub.
    base_adapter: UserAdapter | None  # the user's own adapter, which is part of p
    _reference: Network | None

    def reference(self) -> Policy:
        raise NotImplementedError

    def set_reference(self, network: Network | None) -> None:
        raise NotImplementedError

    def has_reference(self) -> bool:
        """Return whether p is at hand or named. A full finetune may have been published without it."""
        if self.config.kind != "full" or self._reference is not None or self.config.base_model_name_or_path:
            return True
        return holds_reference(self.origin)

    def input_folders(self) -> list[Path]:
        """Return the local folders that this model was read from, which saving must not harm."""
        names = [self.config.base_model_name_or_path or "", self.base_adapter and self.base_adapter.name]
        for network in filter(None, (self.language_model, self._reference)):
            names += folders_of(network)
        found = [Path(name).absolute() for name in names if name and os.path.isdir(name)]
        own = Path(self.origin.get("name", ""), self.origin.get("subfolder", ""))
        others = [path for path in dict.fromkeys(found) if path not in (own, own / REFERENCE_FOLDER)]
        return [*others, own] if own.is_absolute() else others

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        ref_model: ModelOrName | None = None,
        **kwargs: Any,
    ) -> Any:
        """Load a full or an adapter checkpoint from a folder or the Hub, with the usual options.

        Args:
            pretrained_model_name_or_path: The checkpoint's folder or Hub id.
            ref_model: The base model, loaded or by name, if it is no longer where the checkpoint says.
            kwargs: The options of transformers' `from_pretrained`. `long_horizon_temperature`, `num_particles`,
                `length_policy` and `neutral_repeats` set the loaded model's defaults, for programs such as
                lm-evaluation-harness that pass options only here.
        """
        name = os.fspath(pretrained_model_name_or_path)
        access = location_options(kwargs)
        config = kwargs.pop("config", None)
        # A given config may be an instance of another copy of this code.
        saved = config.to_dict() if isinstance(config, PreTrainedConfig) else read_config(config or name, **access)
        if saved.get("model_type") != LHTSConfig.model_type:
            raise ValueError(
                f"{name} is not an LHTS checkpoint. To wrap a stock model, use `LHTSForCausalLM.from_base`."
            )
        config = LHTSConfig.from_dict(saved)
        for key in [key for key in kwargs if key in LHTSConfig.__annotations__ or key == "use_cache"]:
            setattr(config, key, kwargs.pop(key))
        defaults = {key: kwargs.pop(key) for key in OWN_OPTIONS if key in kwargs}
        as_temperatures(defaults.get("long_horizon_temperature", 1), "long_horizon_temperature", 1)
        wants_report = kwargs.pop("output_loading_info", False)
        adapter = None
        if config.base_adapter is not None:
            adapter = load_user_adapter(name, **inside(access, BASE_ADAPTER_FOLDER))
        with explaining_damage(name), bars_if_slow():
            if config.kind != "adapter":
                kwargs.update(config=config, output_loading_info=True, use_safetensors=True)
                loaded: Any = super().from_pretrained(name, **kwargs)
                model, report = loaded
                if adapter is not None and config.kind == "untrained":
                    attach_updates(model.language_model, load_updates(name, **inside(access, BASE_ADAPTER_FOLDER)))
                    set_adapter_of(model.language_model, adapter)
            else:
                model, report = cls._from_adapter(name, config, access, adapter, ref_model, kwargs)
        if report["missing_keys"] or report["unexpected_keys"]:
            wrong = sorted({*report["missing_keys"], *report["unexpected_keys"]})
            raise damaged(name, f"its weights do not match its config, at {wrong[:3]}")
        vars(model.generation_config).update(defaults)
        model.base_adapter = adapter
        model.origin = {"name": os.path.abspath(name) if os.path.isdir(name) else name, **access}
        if config.kind == "full" and hasattr(model, "hf_device_map"):
            model.origin["placement"] = _reference_placement(model.hf_device_map, kwargs.get("offload_folder"))
        keep_4bit_layout(model)
        examine(model.language_model)
        if ref_model is not None and config.kind == "full":
            model.set_reference(
                load_base(config, model.origin, adapter, ref_model, **model.origin.get("placement", {}))
            )
        return (model, report) if wants_report else model

    @classmethod
    def _from_adapter(
        cls,
        name: str,
        config: LHTSConfig,
        access: Origin,
        adapter: UserAdapter | None,
        ref_model: ModelOrName | None,
        kwargs: dict[str, Any],
    ) -> tuple[Self, dict[str, list[str]]]:
        weights = load_file(str(cached_file(name, SAFE_WEIGHTS_NAME, **access)))
        generation_config = kwargs.pop("generation_config", None) or GenerationConfig.from_pretrained(name, **access)
        own = (*ACCESS_OPTIONS, *_AUTO_CLASS_OPTIONS, "revision", "subfolder")
        options = {key: value for key, value in kwargs.items() if key not in own}
        base = load_base(config, {"name": name, **access}, adapter, ref_model, config=config.text_config, **options)
        config.text_config = base.config
        config.name_or_path = name
        config._attn_implementation = base.config._attn_implementation
        model = cls(config, copy.deepcopy(base) if base is ref_model else base)
        model.generation_config = generation_config
        result = model.load_state_dict(weights, strict=False)
        missing = [key for key in result.missing_keys if is_trained_by_adapter(key)]
        return model.eval(), {"missing_keys": missing, "unexpected_keys": result.unexpected_keys}

    @bars_if_slow()
    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the model with its code and its card. Any adapter of the user's is saved too, and p if it has no name.

        An LHTS checkpoint in the folder is replaced, once the new one is whole. Any other model is refused, and so is
        a file of the user's that has the name of one of ours.

        Args:
            save_directory: The folder, which is made if it is missing.
            is_main_process: Whether this process writes. Pass False in the other processes of a distributed run.
            state_dict: The weights to save in place of the model's own, as when they were gathered from shards.
            push_to_hub: This is refused. Call `push_to_hub`.
            kwargs: Other options of transformers' `save_pretrained`, such as `max_shard_size`.
        """
        if push_to_hub:
            raise ValueError("`save_pretrained(push_to_hub=True)` is not supported. Call `model.push_to_hub`.")
        if not is_main_process:
            return
        check_reloadable(self.language_model)
        with protecting(self.input_folders()), staged(Path(save_directory)) as scratch:
            self._write_files(scratch, dict(self.state_dict() if state_dict is None else state_dict), **kwargs)

    def _write_files(self, folder: Path, state_dict: dict[str, Tensor], **kwargs: Any) -> None:
        stores_reference = self.config.base_model_name_or_path is None and self.has_reference()
        if stores_reference and self.config.kind != "untrained":
            reference = self.reference().network
            with saving_on_any_rank(reference):
                reference.save_pretrained(folder / REFERENCE_FOLDER, state_dict=base_weights(reference))
        if self.base_adapter is not None:
            self.base_adapter.save(folder / BASE_ADAPTER_FOLDER, self.config.base_model_name_or_path)
            if stores_reference or self.config.kind == "untrained":
                network = self.reference().network if self.config.kind == "full" else self.language_model
                save_updates(frozen_updates(network), folder / BASE_ADAPTER_FOLDER)
        if self.config.kind == "adapter":
            state_dict = {key: value for key, value in state_dict.items() if is_trained_by_adapter(key)}
            kwargs = {"save_original_format": False}  # one file, under the names that `_from_adapter` loads
        # Not left to `register_for_auto_class`, which would copy the file of a subclass, such as FSDP's.
        self.config.auto_map = dict(AUTO_MAP)
        self.config.format_version = FORMAT_VERSION
        (folder / CODE_NAME).write_text(shipped_code(), encoding="utf-8")
        self._copy_plots(folder)
        (folder / CARD_NAME).write_text(render_card(self.config, self.generation_config), encoding="utf-8")
        with saving_on_any_rank(self):
            super().save_pretrained(folder, state_dict=state_dict, **kwargs)

    def _copy_plots(self, folder: Path) -> None:
        """Bring along the card's picture. If that is out of reach, the card goes without it, and the save goes on."""
        card = self.config.card or {}
        if card.get("plots"):
            try:
                found = cached_file(self.origin.get("name", ""), CARD_PLOTS, **location_options(self.origin))
            except (OSError, ValueError):
                found = None
            if found is None:
                del card["plots"]
            else:
                shutil.copyfile(found, folder / CARD_PLOTS)

    def push_to_hub(  # type: ignore[override]
        self,
        repo_id: str,
        *,
        include_base: bool = False,
        max_shard_size: int | str = "50GB",
        tags: str | list[str] | None = None,
        **kwargs: Any,
    ) -> CommitInfo:
        """Upload the model with its code, its card and any tokenizer that it knows, in one commit.

        Args:
            repo_id: The repository, as NAMESPACE/NAME.
            include_base: Also upload the base model's weights. An adapter whose base has no Hub id needs this.
            max_shard_size: The largest file of weights.
            tags: More tags for the card.
            kwargs: `private`, `token`, and the options of `HfApi.create_commit`, such as `commit_message`.
        """
        require_token(repo_id, kwargs.get("token"))
        if not include_base:
            check_works_without_base(self.config)
        tags = [tags] if isinstance(tags, str) else tags or []
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if (tokenizer := own_tokenizer(self)) is not None:
                save_portable_tokenizer(tokenizer, folder)
            copy_card(Path(self.origin.get("name") or folder), folder)
            save_copy(self, folder, include_base, tags, max_shard_size=max_shard_size)
            return upload(release_of(folder, include_base), repo_id, **kwargs)


def own_tokenizer(model: LHTSPreTrainedModel) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer saved with the model's checkpoint, else with the user's adapter, else with the base model.

    It is None if there is none, or if the adapter may have added tokens that the base model's tokenizer lacks.
    """
    access = access_options(model.origin)
    adapter = model.base_adapter
    saved = find_tokenizer((model.origin.get("name"), model.origin.get("revision")), **access)
    if own := saved or (adapter and adapter.tokenizer):
        return own
    of_base = find_tokenizer((model.config.base_model_name_or_path, model.config.base_model_revision), **access)
    may_lack_tokens = of_base and adapter and adapter.embedding_rows(model.language_model) > len(of_base)
    return None if may_lack_tokens else of_base


def embed_base(model: LHTSPreTrainedModel) -> None:
    """From now on save p inside the checkpoint, which then names no other model's folder or revision."""
    config = model.config
    if config.kind == "full":
        model.reference()  # loads p while its name is known
    if base := hub_base(config):
        config.card = {**(config.card or {}), "base_model": base}
    config.base_model_name_or_path = None
    config.base_model_revision = None


def save_copy(
    model: LHTSPreTrainedModel, folder: Path, with_base: bool = False, tags: list[str] | None = None, **kwargs: Any
) -> None:
    """Save a copy for other people, with more tags and perhaps its base model. The model is left as it was."""
    config = model.config
    kept = {key: getattr(config, key) for key in ("base_model_name_or_path", "base_model_revision", "card")}
    try:
        if with_base:
            embed_base(model)
        if tags := [*(tags or []), *(model.model_tags or [])]:
            card = config.card or {}
            config.card = {**card, "tags": [*card.get("tags", []), *tags]}
        model.save_pretrained(folder, **kwargs)
    finally:
        config.update(kept)
