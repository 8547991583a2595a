"""Writing a folder so that a failure leaves what was there before."""

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from .card import CARD_NAME, is_own_writing

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "model_index.json")  # of transformers and of diffusers


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in _CONFIGS)


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        if isinstance(error, FileExistsError) or isinstance(error.__cause__, OSError | SafetensorError | RuntimeError):
            raise
        raise OSError(
            f"Could not save to {folder}: {error}. Check that the disk is not full and the folder is writable. "
            "Earlier files are unchanged."
        ) from error


@contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder, and move its files into `folder` once all are written, the config last.

    A README that the user wrote stays.
    """
    target = Path(folder)
    with explaining_write_errors(target):
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="_saving-", dir=target) as temporary:
            yield Path(temporary)
            if is_own_writing(target / CARD_NAME):
                Path(temporary, CARD_NAME).unlink(missing_ok=True)
            written = sorted(Path(temporary).iterdir(), key=lambda path: path.name in _CONFIGS)
            if holds_model(target):
                warnings.warn(f"Replacing the model that was saved in {target}.", stacklevel=4)
            stale = {path.name for path in target.iterdir() if _WEIGHT_FILE.fullmatch(path.name)}
            for path in written:
                if path.is_dir():
                    shutil.rmtree(target / path.name, ignore_errors=True)
                os.replace(path, target / path.name)
            for name in stale - {path.name for path in written}:
                (target / name).unlink()
