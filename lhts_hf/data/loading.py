"""Load clean rows from files, folders, saved data or the Hub."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import datasets

from .caching import cache_path, is_cached, read_cache, write_cache
from .columns import Record, Row, clean_rows, schema_of
from .formats import read_dataset, read_file
from .report import Report
from .sources import Part, Source, names_in, resolve

logger = logging.getLogger(__name__)


def load_rows(
    source: Source,
    *,
    split: str | None = None,
    config_name: str | None = None,
    text_column: str | None = None,
    streaming: bool = False,
) -> datasets.Dataset | datasets.IterableDataset:
    """Load a source as rows of one kind, logging a warning for anything skipped.

    Args:
        source: A file, a folder, a `save_to_disk` folder, a Hub id (`owner/name`), or several of these.
        split: The split to read. The default is `train`, or the only split there is.
        config_name: The configuration of a Hub data set.
        text_column: A column to use as `text`.
        streaming: Read the source afresh on each pass, in place of caching it as an Arrow file.

    Returns:
        Rows with the columns `text`; `prompt`; `prompt` and `completion`; `messages`; `input_ids`; or
        `input_ids` and `labels`. `long_horizon_temperature` is kept too if the source has it.

    Raises:
        FileNotFoundError: The source does not exist.
        ValueError: The source is empty, malformed or ambiguous. A stream raises on reaching the faulty row.
    """
    reader = _open(source, split, config_name, text_column, streaming)
    if streaming:
        features = datasets.Features.from_arrow_schema(schema_of(next(reader.rows(Report()))))
        return datasets.IterableDataset.from_generator(reader.logged_rows, features=features)
    path = reader.cache_path()
    if not is_cached(path):
        report = Report()
        write_cache(path, reader.rows(report), report)
    dataset, report = read_cache(path)
    _log(report, reader.name)
    return dataset


def iter_rows(
    source: Source,
    *,
    split: str | None = None,
    config_name: str | None = None,
    text_column: str | None = None,
    streaming: bool = False,
) -> Iterator[Row]:
    """Yield the rows of `load_rows` as plain dicts, reading no further than asked and caching nothing.

    `streaming` matters only for a Hub data set, which is otherwise downloaded first. Skipped rows are
    reported when the iterator ends or is discarded.
    """
    return _open(source, split, config_name, text_column, streaming).logged_rows()


@dataclass
class _Reader:
    """A resolved source that can be read any number of times, in any process."""

    name: str
    parts: list[Part]
    text_column: str | None

    def rows(self, report: Report) -> Iterator[Row]:
        yield from clean_rows(self._records(report), self.text_column, report)
        if not report.kept:
            raise ValueError(" ".join([f"{self.name}: there are no rows with data.", *report.messages(self.name)]))

    def logged_rows(self) -> Iterator[Row]:
        report = Report()
        try:
            yield from self.rows(report)
        finally:
            if report.kept:
                _log(report, self.name)

    def cache_path(self) -> Path:
        files = [file for part in self.parts for file in ([part] if isinstance(part, Path) else part.files)]
        # A Hub data set's fingerprint covers its revision, configuration and split.
        names = [str(part) if isinstance(part, Path) else (part.name, part.dataset._fingerprint) for part in self.parts]
        return cache_path(files, (names, self.text_column))

    def _records(self, report: Report) -> Iterator[Record]:
        for part in self.parts:
            if isinstance(part, Path):
                yield from read_file(part, self.text_column, report)
            else:
                yield from read_dataset(part.dataset, part.name, self.text_column, report)


def _open(source: Source, split: str | None, config: str | None, text_column: str | None, streaming: bool) -> _Reader:
    names = [os.fspath(name) for name in names_in(source)]
    name = names[0] if len(names) == 1 else f"{len(names)} sources"
    report = Report()
    parts = resolve(source, split, config, streaming, report)
    _log(report, name)
    return _Reader(name, parts, text_column)


def _log(report: Report, name: str) -> None:
    for message in report.messages(name):
        logger.warning(message)
