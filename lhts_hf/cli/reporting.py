"""The files and the table that every kind of `lhts evaluate` ends with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import Json, locked, write_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@contextmanager
def holding_output(output: Path, overwrite: bool, page_only: bool = False) -> Iterator[None]:
    """Make sure, before the long work, that its results will replace nothing unasked, and keep other runs away."""
    page = output.with_suffix(".html")
    if output == page or output.is_dir():
        raise ValueError("--output names the JSON file, such as results.json. The HTML report is written beside it.")
    with locked(output, output.with_name(f".{output.stem}.lhts-lock")):
        for path in [page] if page_only else [output, page]:
            if path.exists() and not overwrite:
                raise FileExistsError(f"{path} already exists. Choose another --output, or pass --overwrite.")
        yield


def recorded_settings(options: "DataclassInstance") -> Json:
    """The options that a result depends on."""
    return {key: value for key, value in asdict(options).items() if key not in ("output", "overwrite")}


def report(results: Json, source: Path, output: Path) -> None:
    from ..evaluation.report import html_report, terminal_report

    page = output.with_suffix(".html")
    print(terminal_report(results))
    write_text(page, html_report(results))
    print(f"Results: {source}\nReport: {page}")
