"""Keeping a study's results as they come, so that a rerun does only what is missing."""

import json
from collections.abc import Callable
from pathlib import Path

import torch

from lhts_hf.files import Json, write_text


def once(path: Path, compute: Callable[[], Json]) -> Json:
    if not path.exists():
        torch.manual_seed(0)
        write_text(path, json.dumps(compute()))
    return json.loads(path.read_bytes())
