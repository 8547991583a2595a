"""Which files of a folder or a Hub repository belong to the model in it, by their exact names.

Everything else there is the user's, and is never deleted or uploaded. This imports no torch.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from ..files import Json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
PIPELINE_RECORD = "lhts.json"
GGUF_ADAPTER = "adapter.gguf"
CARD_PLOTS = "lhts_plots.png"  # A checkpoint has this picture if its config's card describes one as "plots".
ENTRY_FILES = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, GGUF_ADAPTER)  # a loader finds a model by one of these
LHTS = "lhts"  # the `model_type` of a checkpoint

BASE_FOLDERS = ("reference/", "base/")  # where a checkpoint and an exported adapter keep a copy of the base model
SUBFOLDERS = (*BASE_FOLDERS, "base_adapter/", "unet/", "scheduler/")
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
)
_VOCABULARY = ("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json")
_TEMPLATE_FOLDER = "additional_chat_templates/"
_INDEX = ".index.json"
# The weights of a model of each kind, by the file that announces it. The first that is there is the one that loads.
_WEIGHTS = {
    CONFIG: ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin"),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
    PIPELINE_INDEX: (),
    "scheduler_config.json": (),
}
TRAINING_ARGUMENTS = "training_args.bin"
_COMPANIONS = ("generation_config.json", "frozen_updates.safetensors", PIPELINE_RECORD, TRAINING_ARGUMENTS)
_OUR_MODELFILE = b'FROM "./model.gguf"'  # how that of an export for Ollama begins
_KIND_KEYS = ("model_type", "peft_type", "_class_name")
_SHARD = re.compile(r"-\d+-of-\d+(?=\.)")
_RELATIVE_IMPORT = re.compile(rb"^\s*from \.(\w+) import", re.MULTILINE)


def is_tokenizer_file(name: str) -> bool:
    return name in (*_TOKENIZER, *_VOCABULARY) or (name.startswith(_TEMPLATE_FOLDER) and name.endswith(".jinja"))


def is_reserved(name: str) -> bool:
    """Return whether a saved model's configuration or weights can have this name."""
    last = _SHARD.sub("", name.rpartition("/")[2]).removesuffix(_INDEX)
    return last in (*_WEIGHTS, *_COMPANIONS) or any(last in weights for weights in _WEIGHTS.values())


def is_local_path(name: object) -> bool:
    """Return whether a model's stored name is a path on somebody's machine, and so no Hub id."""
    return isinstance(name, str) and bool(re.match(r"[/\\~.]|[A-Za-z]:[/\\]", name))


@dataclass(frozen=True)
class SavedModel:
    """The files of a folder or a repository, which may hold a model.

    Attributes:
        names: The files' paths from the top, with forward slashes.
        read: A function from one of `names` to that file's content.
    """

    names: frozenset[str]
    read: Callable[[str], bytes]

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Look at a local folder, which need not exist. Only the subfolders that a model can have are listed."""
        prefixes = [prefix for prefix in ("", *SUBFOLDERS, _TEMPLATE_FOLDER) if (folder / prefix).is_dir()]
        names = [prefix + entry.name for prefix in prefixes for entry in os.scandir(folder / prefix) if entry.is_file()]
        return cls(frozenset(names), lambda name: (folder / name).read_bytes())

    def settings(self, name: str) -> Json:
        """Return what a JSON file holds. It is empty if the file is missing, or holds anything but an object."""
        try:
            found = json.loads(self.read(name)) if name in self.names else {}
        except ValueError:
            return {}
        return found if isinstance(found, dict) else {}

    @cached_property
    def kind(self) -> str | None:
        """A name that is the same for models of the same sort, such as "lhts" or "gpt2". None if there is no model."""
        for entry in (ADAPTER_CONFIG, CONFIG, PIPELINE_INDEX):
            if kind := self._announced(entry):
                return kind
        return "gguf" if GGUF_ADAPTER in self.names else None

    @property
    def is_ours(self) -> bool:
        """Whether this is an LHTS checkpoint, or a diffusion pipeline that LHTS trained."""
        return self.kind == LHTS or bool(self._announced(PIPELINE_INDEX) and self.settings(PIPELINE_RECORD))

    @cached_property
    def files(self) -> set[str]:
        """The model's own files, with its tokenizer's, and without its card."""
        if self.kind is None:
            return set()
        own = {name for prefix in ("", *SUBFOLDERS) if self._has_part(prefix) for name in self._part(prefix)}
        if self.kind == LHTS:
            own |= self._code()
            card = self.settings(CONFIG).get("card")
            own |= {CARD_PLOTS} if isinstance(card, dict) and card.get("plots") else set()
        if self.kind == "gguf":
            own |= {GGUF_ADAPTER, "Modelfile"}
        elif self.kind != LHTS and "Modelfile" in self.names and self.read("Modelfile").startswith(_OUR_MODELFILE):
            own |= {"Modelfile", "Modelfile.legacy"}
        return own & self.names

    @property
    def base_name(self) -> str | None:
        """The Hub id or the folder of the model that this one was trained from, if it names one."""
        names = [self.settings(entry).get("base_model_name_or_path") for entry in (CONFIG, ADAPTER_CONFIG)]
        names.append(self.settings(PIPELINE_RECORD).get("base_model"))
        return next((name for name in names if name and isinstance(name, str)), None)

    def _announced(self, entry: str) -> str | None:
        settings = self.settings(entry)
        return next((str(settings[key]) for key in _KIND_KEYS if settings.get(key)), None)

    def _part(self, prefix: str) -> Iterator[str]:
        """Yield the names that the model, or its part in the subfolder `prefix`, may have."""
        for entry in (entry for entry in _WEIGHTS if self._announced(prefix + entry)):
            yield from (prefix + name for name in (entry, *_COMPANIONS))
            for weights in (prefix + name for name in _WEIGHTS[entry]):
                if {weights, weights + _INDEX} & self.names:
                    shards = self.settings(weights + _INDEX).get("weight_map", {}).values()
                    yield from (weights, weights + _INDEX, *(prefix + name for name in shards))
                    break
        if self.settings(f"{prefix}tokenizer_config.json"):
            has_one_file = f"{prefix}tokenizer.json" in self.names
            yield from (prefix + name for name in (*_TOKENIZER, *(() if has_one_file else _VOCABULARY)))
            yield from (name for name in self.names if name.startswith(_TEMPLATE_FOLDER) and is_tokenizer_file(name))

    def _has_part(self, prefix: str) -> bool:
        """Return whether the model uses this subfolder. If it does not, a model there is another one, of the user's."""
        config = self.settings(CONFIG)
        if prefix == "reference/":
            return config.get("model_type") == LHTS and not config.get("base_model_name_or_path")
        if prefix == "base_adapter/":
            return config.get("model_type") == LHTS and bool(config.get("base_adapter"))
        if prefix == "base/":
            return Path(self.settings(ADAPTER_CONFIG).get("base_model_name_or_path") or "").name == "base"
        return not prefix or bool(self._announced(PIPELINE_INDEX))

    def _code(self) -> set[str]:
        """Return a checkpoint's `modeling.py`, and in one of version 0.1 the files that this imports."""
        found: set[str] = set()
        waiting = {"modeling.py"}
        while waiting := (waiting & self.names) - found:
            found |= waiting
            modules = [module for name in waiting for module in _RELATIVE_IMPORT.findall(self.read(name))]
            waiting = {f"{module.decode()}.py" for module in modules}
        return found
