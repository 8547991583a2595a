"""Named columns of any source, for data that is not text to train on."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .columns import Record, choose_columns
from .formats import format_of, read_file, read_parquet
from .report import Report
from .sources import Source, resolve

logger = logging.getLogger(__name__)


def _records(source: Source, first: str, split: str | None, config: str | None, report: Report) -> Iterator[Record]:
    for part in resolve(source, split, config, True, report):
        if not isinstance(part, Path):
            yield from ((f"{part.name}, row {n}", row) for n, row in enumerate(part.dataset.with_format(None), 1))
        elif format_of(part) == ".parquet":
            yield from read_parquet(part, first, report, every_column=True)
        else:
            yield from read_file(part, first, report)


def iter_fields(
    source: Source, columns: Sequence[str], split: str | None = None, config_name: str | None = None
) -> Iterator[tuple[str, list[Any]]]:
    """Where each row is, and its values in `columns`. Rows in which one is empty are skipped and reported."""
    report = Report()
    try:
        for where, record in _records(source, columns[0], split, config_name, report):
            if isinstance(record, str) and record.strip():
                raise ValueError(f"{where}: this is plain text. Give a table with the columns {', '.join(columns)}.")
            if not isinstance(record, dict) or not record:
                continue
            try:
                values = [record[choose_columns(list(record), name, where, report)["text"]] for name in columns]
            except ValueError as error:
                raise ValueError(f"{error} The columns needed are {', '.join(columns)}.") from None
            if any(value is None or value == [] or not str(value).strip() for value in values):
                report.skip("with an empty column", where)
                continue
            report.kept += 1
            yield where, values
    finally:
        for message in report.messages(str(source)):
            logger.warning(message)
