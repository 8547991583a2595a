"""The JSON file of an evaluation."""

import json
import os
from pathlib import Path
from typing import Any

from ..lm.staging import explaining_write_errors

FORMAT_VERSION = 1
_KIND = "lhts-evaluation"


def new_results(settings: dict[str, Any]) -> dict[str, Any]:
    return {"format": _KIND, "format_version": FORMAT_VERSION, "settings": settings, "models": []}


def write_whole(path: Path, text: str) -> None:
    """Replace `path` only once all of `text` is written."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with explaining_write_errors(path):
            temporary.write_text(text, encoding="utf-8")
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def save_results(results: dict[str, Any], path: Path) -> None:
    write_whole(path, json.dumps(results, indent=1, allow_nan=False) + "\n")


def load_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Give a file that `lhts evaluate` wrote.") from None
    if not isinstance(results, dict) or results.get("format") != _KIND:
        raise ValueError(f"{path} does not hold evaluation results. Give a file that `lhts evaluate` wrote.")
    if results["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {results['format_version']}, and this lhts_hf reads up to {FORMAT_VERSION}. "
            "Upgrade lhts_hf."
        )
    return results
