"""Read CSV and TSV, finding the delimiter and the header row. Every cell stays text."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from .columns import MAX_ROW_CHARS, Record, choose_columns, has_content_column, no_column_error
from .decoding import read_lines
from .report import Report, listing

HEADER_SEARCH_LINES = 50
_MAX_HEADER_CHARS = 100_000
_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER = "\x1f"


@dataclass
class _Header:
    line: int
    names: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def padded(self) -> bool:
        return self.width > 1 and all(name.startswith(" ") for name in self.names[1:] if name)


def read_csv(path: Path, text_column: str | None, report: Report) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    # Only the start of each line is kept while looking for the header.
    opening = islice(read_lines(path, Report(), _MAX_HEADER_CHARS), HEADER_SEARCH_LINES)
    start = {number: text for number, text in reversed(list(opening)) if text.strip(_DELIMITERS + ' "')}
    if not start:
        return
    header = _find_header(sorted(start.items()), text_column, path)
    names = [name.strip() for name in header.names]
    chosen = choose_columns(names, text_column, f"{path}, line {header.line}", report)
    needed = 1 + max(map(names.index, chosen.values()))

    lines = read_lines(path, report, MAX_ROW_CHARS)
    for number, _ in lines:
        if number == header.line:
            break
        report.skip("above the header", f"{path}, line {number}")
    # Spaces after a delimiter are padding only if the header has them too: a completion may start with one.
    for where, cells in _parse(lines, header.delimiter, header.padded, path):
        if not any(cell.strip() for cell in cells):
            yield where, None
        elif len(names) > 1 and cells == header.names:
            report.skip("repeating the header", where)
        elif len(cells) < needed:
            report.skip("with too few cells", where)
        elif any(cell.strip() for cell in cells[_last_named(names) :]):
            raise ValueError(
                f"{where}: {len(cells)} cells, but the header on line {header.line} names {_last_named(names)}. "
                f"Columns found: {listing(names)}. Put double quotes around text that contains {header.delimiter!r}."
            )
        else:
            yield where, dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def _last_named(names: list[str]) -> int:
    return next(count for count in range(len(names), 0, -1) if names[count - 1])


def _as_header(number: int, text: str, text_column: str | None) -> _Header:
    """Split a line by the delimiter that gives a known column, and among those the most cells."""
    text = text.replace("\0", "")  # Python 3.10's csv module refuses NUL.
    options = [_Header(number, next(csv.reader([text], delimiter=d)), d) for d in _NO_DELIMITER + _DELIMITERS]
    for option in options:
        option.names = [name.replace('"', "") if name.startswith(' "') else name for name in option.names]
    return max(options, key=lambda option: (has_content_column(option.names, text_column), len(option.names)))


def _find_header(start: list[tuple[int, str]], text_column: str | None, path: Path) -> _Header:
    lines = [_as_header(number, text, text_column) for number, text in start]
    known = [has_content_column(line.names, text_column) for line in lines]
    index = known.index(True) if True in known else None
    # After an odd number of quotes, a line is part of a cell's text.
    if index is None or sum(text.count('"') for _, text in start[:index]) % 2:
        least = min(2, max(line.width for line in lines[:3]))
        likely = next(line for line in lines if line.width >= least)
        raise no_column_error(likely.names, text_column, f"{path}, line {likely.line}")
    header = lines[index]
    if known[index + 1 : index + 2] == [True] and lines[index + 1].width > header.width:
        upper, lower = header, lines[index + 1]
    elif index and _continues(lines[index - 1], header):
        upper, lower = lines[index - 1], header
    else:
        return header
    raise ValueError(
        f"{path}, line {upper.line}: this line or line {lower.line} could be the header. Columns found: "
        f"{listing(upper.names)} or {listing(lower.names)}. Remove the title if there is one; otherwise name the "
        "column to use with --text_column, and quote the row's text."
    )


def _continues(above: _Header, line: _Header) -> bool:
    """Whether a line looks like the next row of a table, in which case a cell such as "text" may be data."""
    alike = (above.delimiter, above.width, above.padded) == (line.delimiter, line.width, line.padded)
    return alike and line.width > 1 and above.line == line.line - 1


def _parse(
    lines: Iterable[tuple[int, str]], delimiter: str, padded: bool, path: Path
) -> Iterator[tuple[str, list[str]]]:
    first = last = size = 0
    latest = ""

    def feed() -> Iterator[str]:
        nonlocal first, last, size, latest
        for number, latest in lines:
            first, size = first or number, size + len(latest) + 1
            if number == last or size > MAX_ROW_CHARS:
                raise ValueError(
                    f"{path}, line {first}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
                    "Close any open quote, or split the row."
                )
            last = number
            yield latest + "\n"

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        first = size = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if first != last or delimiter not in ("\t", _NO_DELIMITER) or "expected after" not in str(error):
                raise ValueError(
                    f"{path}, line {first}: the row's quotes do not pair up (reading stopped on line {last}: {error}). "
                    'Put double quotes around the whole cell, and write "" for a quote inside it.'
                ) from None
            # These files are often written with no quoting at all: "Stop," she said.
            cells = latest.split(delimiter)
        yield f"{path}, line {first}", cells
