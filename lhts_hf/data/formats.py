"""Pick a reader by file name, and read the simple formats: plain text, Parquet and `datasets` objects."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset

from .columns import Record, choose_columns, has_content_column
from .csv_records import read_csv
from .decoding import open_bytes, read_lines
from .json_records import read_json
from .report import Report

TEXT_PIECE_CHARS = 100_000


def read_text(path: Path, text_column: str | None, report: Report) -> Iterator[Record]:
    previous = 0
    for number, text in read_lines(path, report, TEXT_PIECE_CHARS):
        where = f"{path}, line {number}"
        if number == previous:
            report.note(f"lines over {TEXT_PIECE_CHARS:,} characters are cut into several rows; none is lost.", where)
        elif number == 1 and (text.startswith('{"') or ("\t" in text and has_content_column(text.split("\t"), None))):
            report.note("read as plain text. If it is JSON Lines or a table, name it .jsonl or .tsv.", where)
        previous = number
        yield where, text


def read_parquet(path: Path, text_column: str | None, report: Report, every_column: bool = False) -> Iterator[Record]:
    number = 0
    with open_bytes(path) as file:
        try:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            chosen = choose_columns(table.schema_arrow.names, text_column, str(path), report)
            columns = None if every_column else list(chosen.values())
            for batch in table.iter_batches(batch_size=64, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", row
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{path}: not a readable Parquet file ({error}). Export or fetch it again.") from None


def read_dataset(
    dataset: Dataset | IterableDataset, name: str, text_column: str | None, report: Report
) -> Iterator[Record]:
    # Other columns are dropped first, so that images and audio are never decoded.
    if dataset.column_names:
        dataset = dataset.select_columns(list(choose_columns(dataset.column_names, text_column, name, report).values()))
    for number, row in enumerate(dataset.with_format(None), 1):
        yield f"{name}, row {number}", row


READERS: dict[str, Callable[[Path, str | None, Report], Iterator[Record]]] = {
    ".txt": read_text,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}


def format_of(path: Path) -> str:
    """The file's extension in lower case, looking past .gz."""
    return (Path(path.stem) if path.suffix.lower() in (".gz", ".gzip") else path).suffix.lower()


def read_file(path: Path, text_column: str | None, report: Report) -> Iterator[Record]:
    reader = READERS.get(format_of(path) or ".txt")
    if reader is None:
        raise ValueError(
            f"{path}: cannot read {format_of(path)} files. Export or rename it to one of {', '.join(READERS)} "
            "(each may end in .gz)."
        )
    return reader(path, text_column, report)
