"""The files and the table that every kind of `lhts evaluate` ends with."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import Json, write_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def claim_output(output: Path, overwrite: bool, page_only: bool = False) -> None:
    """Make sure, before the long work, that its results can be written and will replace nothing unasked."""
    page = output.with_suffix(".html")
    if output == page or output.is_dir():
        raise ValueError("--output names the JSON file, such as results.json. The HTML report is written beside it.")
    for path in [page] if page_only else [output, page]:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} already exists. Choose another --output, or pass --overwrite.")
    output.parent.mkdir(parents=True, exist_ok=True)


def recorded_settings(options: "DataclassInstance") -> Json:
    """The options that a result depends on."""
    return {key: value for key, value in asdict(options).items() if key not in ("output", "overwrite")}


def report(results: Json, source: Path, output: Path) -> None:
    from ..evaluation.report import html_report, terminal_report

    page = output.with_suffix(".html")
    print(terminal_report(results))
    write_text(page, html_report(results))
    print(f"Results: {source}\nReport: {page}")
