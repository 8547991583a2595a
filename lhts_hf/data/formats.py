"""Pick a reader by file name, and read the simple formats: text, Markdown, Excel, Parquet and `datasets` objects."""

import datetime
import zipfile
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset

from .arrow import without_padding
from .columns import Record, Wanted
from .csv_records import HEADER_SEARCH_LINES, Header, find_header, read_csv, table_records
from .decoding import open_bytes, open_text, read_lines
from .json_records import read_json
from .report import Report, listing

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


def read_markdown(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    """A document is one row, as its lists, tables and code run over many lines."""
    line = 1
    with open_text(path, report) as file:
        while text := file.read(TEXT_PIECE_CHARS) + file.readline(TEXT_PIECE_CHARS):
            if line > 1:
                report.note(f"a document over {TEXT_PIECE_CHARS:,} characters is cut into several rows.", str(path))
            yield f"{path}, line {line}", text.lstrip("\ufeff")
            line += text.count("\n")


def read_excel(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    """Read the first visible sheet that has the wanted columns."""
    import openpyxl

    with open_bytes(path) as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            tables = []
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write a wrong size, which would hide rows
                rows = enumerate(([_cell(value) for value in row] for row in sheet.values), 1)
                opening = list(islice(rows, HEADER_SEARCH_LINES))
                if lines := [Header(n, list(map(str, row)), "") for n, row in opening if any(c != "" for c in row)]:
                    rank = (sheet.sheet_state == "visible", max(wanted.fit(line.names) for line in lines))
                    tables.append((rank, sheet.title, lines, chain(opening, rows)))
            if not tables:
                return
            _, title, lines, numbered = max(tables, key=lambda table: table[0])
            if others := [table[1] for table in tables if table[1] != title]:
                report.note(f"using the sheet {title!r} and ignoring {listing(others)}.", str(path))
            header = find_header(lines, wanted, f"{path}, line")
            # A sheet does not store the empty cells at a row's end.
            body = ((n, row + [""] * (len(header.names) - len(row))) for n, row in numbered if n > header.line)
            yield from table_records(header, body, wanted, f"{path}, line", report)
        except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:  # XML's errors are SyntaxErrors
            raise ValueError(f"{path}: not a readable Excel workbook ({error}). Save it again as .xlsx.") from None


def _cell(value: object) -> object:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else value


def read_parquet(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    number = 0
    with open_bytes(path) as file:
        try:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = wanted.to_read(table.schema_arrow.names, str(path), report)
            for batch in table.iter_batches(batch_size=64, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", without_padding(row, batch.schema)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{path}: not a readable Parquet file ({error}). Export or fetch it again.") from None


def read_dataset(dataset: Dataset | IterableDataset, name: str, wanted: Wanted, report: Report) -> Iterator[Record]:
    if dataset.column_names:
        dataset = dataset.select_columns(wanted.to_read(dataset.column_names, name, report))
    schema = dataset.features.arrow_schema if dataset.features else None
    for number, row in enumerate(dataset.with_format(None), 1):
        yield f"{name}, row {number}", without_padding(row, schema)


READERS: dict[str, Callable[[Path, Wanted, Report], Iterator[Record]]] = {
    ".txt": read_text,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".xlsx": read_excel,
    ".md": read_markdown,
    ".markdown": read_markdown,
}


def format_of(path: Path) -> str:
    """The file's extension in lower case, looking past .gz and .zst."""
    return (Path(path.stem) if path.suffix.lower() in (".gz", ".gzip", ".zst", ".zstd") else path).suffix.lower()


def read_file(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    reader = READERS.get(format_of(path) or ".txt")
    if reader is None:
        raise ValueError(
            f"{path}: cannot read {format_of(path)} files. Export or rename it to one of {', '.join(READERS)} "
            "(each may end in .gz or .zst)."
        )
    return reader(path, wanted, report)
