"""The JSON file of an evaluation."""

import json
from pathlib import Path

from ..files import Json, write_text
from ..lm.load_versions import check_version

FORMAT_VERSION = 1
_KIND = "lhts-evaluation"


def new_results(settings: Json) -> Json:
    return {"format": _KIND, "format_version": FORMAT_VERSION, "settings": settings, "models": []}


def save_results(results: Json, path: Path) -> None:
    write_text(path, json.dumps(results, indent=1, allow_nan=False) + "\n")


def load_results(path: Path) -> Json:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Give a file that `lhts evaluate` wrote.") from None
    if not isinstance(results, dict) or results.get("format") != _KIND:
        raise ValueError(f"{path} does not hold evaluation results. Give a file that `lhts evaluate` wrote.")
    check_version(results.get("format_version"), FORMAT_VERSION, path)
    return results
