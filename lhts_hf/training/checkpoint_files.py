"""Trainer checkpoints on disk: finding them, sealing them, and telling whole ones from damaged ones."""

import json
import os
import re
import zlib
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from ..files import Json
from ..lm.load_versions import check_version

FORMAT_VERSION = 1
MANIFEST_NAME = "lhts_state.json"
STATISTICS_NAME = "lhts_statistics.safetensors"


def list_checkpoints(output_dir: str | os.PathLike[str]) -> list[Path]:
    """The checkpoint-N folders, oldest first."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def seal(folder: Path, record: Json) -> None:
    """Write `record` with a checksum of each file, and flush everything to the disk."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    # The Trainer's own state is rewritten when one step is saved twice, so it is checked by parsing.
    sums = {path.relative_to(folder).as_posix(): _checksum(path) for path in files if path.name != TRAINER_STATE_NAME}
    manifest = {"format_version": FORMAT_VERSION, **record, "files": sums}
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    for path in [*files, folder / MANIFEST_NAME]:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def read_sealed(folder: Path) -> Json:
    """The record of a checkpoint, once every file in it is found unchanged."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint folder {folder}. Check `resume_from_checkpoint`.")

    def unusable(cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {folder}: {cause}. Move that folder away to resume from an earlier checkpoint, or "
            "start a new run from its weights by loading it as the model."
        )

    documents = {}
    for name in (MANIFEST_NAME, TRAINER_STATE_NAME):
        try:
            documents[name] = json.loads((folder / name).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            raise unusable(f"{name} is missing or damaged") from None
    manifest = documents[MANIFEST_NAME]
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise unusable(f"{MANIFEST_NAME} is damaged")
    check_version(manifest["format_version"], FORMAT_VERSION, f"The trainer state in {folder}")
    if STATISTICS_NAME not in manifest["files"]:
        raise unusable("it was saved with `save_only_model`, so it has no optimizer or baselines")
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file() or _checksum(folder / name) != expected:
            raise unusable(f"{name} is missing or damaged")
    return manifest
