"""Whole records and named columns of any source, for data that is more than text to train on."""

from collections.abc import Iterator, Sequence
from typing import Any

from .columns import CONTENT_NAMES, Row, Wanted, find_column
from .loading import Reader
from .report import Report
from .rows import clean_rows
from .sources import Source


def iter_records(
    source: Source,
    candidates: Sequence[str] = CONTENT_NAMES,
    split: str | None = None,
    config_name: str | None = None,
    streaming: bool = True,
    plain_text: bool = True,
) -> Iterator[tuple[str, Row]]:
    """Where each record is, and all of its columns with their names and values as the source has them.

    A record must have one of the columns in `candidates`, by which a table's header is found too. A line of plain text
    gets the first of them as its name, or is refused if `plain_text` is off. Blank records are skipped and reported.
    """
    wanted = Wanted(any_of=tuple(candidates))
    reader = Reader(source, split, config_name, wanted, streaming)
    report = Report()
    try:
        for where, record in reader.records(report):
            if not record or (isinstance(record, str) and record.isspace()):
                report.skip("blank", where)
                continue
            if isinstance(record, str):
                if not plain_text:
                    raise ValueError(f"{where}: this is plain text. Give a table with a column {candidates[0]!r}.")
                record = {candidates[0]: record}
            if not wanted.fit(record):
                raise wanted.missing(list(record), where)
            report.kept += 1
            yield where, record
    finally:
        report.log(reader.name)


def row_from_record(
    record: Row, where: str, text_column: str | None = None, report: Report | None = None
) -> Row | None:
    """The row that `iter_rows` gives for a record, or None where it would skip it, which is counted in `report`."""
    return next(clean_rows([(where, record)], Wanted(text_column), report or Report()), None)


def iter_fields(
    source: Source, columns: Sequence[str], split: str | None = None, config_name: str | None = None
) -> Iterator[tuple[str, list[Any]]]:
    """Where each row is, and its values in `columns`. Rows in which one is empty are skipped and reported."""
    report = Report()
    try:
        for where, record in iter_records(source, columns[:1], split, config_name, plain_text=False):
            values = [record[find_column(name, list(record), where)] for name in columns]
            if any(value is None or value == [] or not str(value).strip() for value in values):
                report.skip("with an empty column", where)
                continue
            report.kept += 1
            yield where, values
    except ValueError as error:
        raise ValueError(f"{error} The columns needed are {', '.join(columns)}.") from None
    finally:
        report.log(str(source))
