"""Saving a model into a folder that may hold one already."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files import writing_into
from .card import CARD_NAME, is_own_writing

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "model_index.json")  # of transformers and of diffusers


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in _CONFIGS)


@contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder to save a model in. Once it is whole, it replaces the model in `folder`, the config last.

    A README that the user wrote stays.
    """
    target = Path(folder)
    with writing_into(target, last=_CONFIGS) as scratch:
        yield scratch
        if not holds_model(scratch):  # nothing was saved, so nothing goes
            return
        if is_own_writing(target / CARD_NAME):
            (scratch / CARD_NAME).unlink(missing_ok=True)
        if holds_model(target):
            warnings.warn(f"Replacing the model that was saved in {target}.", stacklevel=4)
        old_weights = [path for path in target.iterdir() if _WEIGHT_FILE.fullmatch(path.name)]
        stale = [path for path in old_weights if not (scratch / path.name).exists()]
    for path in stale:
        path.unlink()
