"""Pick a reader by file name, and read the simple formats: plain text, Parquet and `datasets` objects."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset

from .columns import Record, Wanted
from .csv_records import read_csv
from .decoding import open_bytes, read_lines
from .json_records import read_json
from .report import Report

TEXT_PIECE_CHARS = 100_000


def read_text(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    previous = 0
    for number, text in read_lines(path, report, TEXT_PIECE_CHARS):
        where = f"{path}, line {number}"
        if number == previous:
            report.note(f"lines over {TEXT_PIECE_CHARS:,} characters are cut into several rows; none is lost.", where)
        elif number == 1 and (text.startswith('{"') or ("\t" in text and Wanted().fit(text.split("\t")))):
            report.note("read as plain text. If it is JSON Lines or a table, name it .jsonl or .tsv.", where)
        previous = number
        yield where, text


def read_parquet(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    number = 0
    with open_bytes(path) as file:
        try:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = wanted.to_read(table.schema_arrow.names, str(path), report)
            for batch in table.iter_batches(batch_size=64, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", row
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{path}: not a readable Parquet file ({error}). Export or fetch it again.") from None


def read_dataset(dataset: Dataset | IterableDataset, name: str, wanted: Wanted, report: Report) -> Iterator[Record]:
    if dataset.column_names:  # other columns are dropped first, so that images and audio are never decoded
        dataset = dataset.select_columns(wanted.to_read(dataset.column_names, name, report))
    for number, row in enumerate(dataset.with_format(None), 1):
        yield f"{name}, row {number}", row


READERS: dict[str, Callable[[Path, Wanted, Report], Iterator[Record]]] = {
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


def read_file(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    reader = READERS.get(format_of(path) or ".txt")
    if reader is None:
        raise ValueError(
            f"{path}: cannot read {format_of(path)} files. Export or rename it to one of {', '.join(READERS)} "
            "(each may end in .gz)."
        )
    return reader(path, wanted, report)
