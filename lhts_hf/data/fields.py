"""Named columns of any source, for data that is not text to train on."""

from collections.abc import Iterator, Sequence
from typing import Any

from .columns import Wanted, find_column
from .loading import Reader
from .report import Report
from .sources import Source


def iter_fields(
    source: Source, columns: Sequence[str], split: str | None = None, config_name: str | None = None
) -> Iterator[tuple[str, list[Any]]]:
    """Where each row is, and its values in `columns`. Rows in which one is empty are skipped and reported."""
    reader = Reader(source, split, config_name, Wanted(any_of=(columns[0],)), streaming=True)
    report = Report()
    try:
        for where, record in reader.records(report):
            if isinstance(record, str) and record.strip():
                raise ValueError(f"{where}: this is plain text. Give a table with the columns {', '.join(columns)}.")
            if isinstance(record, str) or not record:
                continue
            try:
                values = [record[find_column(name, list(record), where)] for name in columns]
            except ValueError as error:
                raise ValueError(f"{error} The columns needed are {', '.join(columns)}.") from None
            if any(value is None or value == [] or not str(value).strip() for value in values):
                report.skip("with an empty column", where)
                continue
            report.kept += 1
            yield where, values
    finally:
        report.log(reader.name)
