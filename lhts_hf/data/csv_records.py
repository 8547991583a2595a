"""Read CSV and TSV, finding the delimiter and the header row. Every cell stays text."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, repeat
from pathlib import Path
from typing import NamedTuple

from .columns import MAX_ROW_CHARS, Record, Wanted
from .decoding import read_lines
from .report import Report, listing

HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # a table of one column has none, so its commas and semicolons are text


class Header(NamedTuple):
    """A line, read as if it were a table's header."""

    line: int
    names: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def padded(self) -> bool:
        """Spaces after a delimiter are padding only if the header has them too: a completion may start with one."""
        return self.width > 1 and all(name.startswith(" ") for name in self.names[1:] if name)


def read_csv(path: Path, wanted: Wanted, report: Report) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    opening: dict[int, str] = {}
    for number, text in islice(read_lines(path, Report(), 100_000), HEADER_SEARCH_LINES):
        if text.strip(_DELIMITERS + ' "'):
            opening.setdefault(number, text)
    if not opening:
        return
    candidates = [_as_header(number, text, wanted) for number, text in opening.items()]
    header = find_header(candidates, wanted, f"{path}, line")
    if sum(text.count('"') for number, text in opening.items() if number < header.line) % 2:  # it is inside a cell
        raise wanted.missing(candidates[0].names, f"{path}, line {candidates[0].line}")
    lines = dropwhile(lambda line: line[0] <= header.line, read_lines(path, report, MAX_ROW_CHARS))
    yield from table_records(header, _parse(lines, header, path), wanted, f"{path}, line", report)


def _as_header(number: int, text: str, wanted: Wanted) -> Header:
    """Split a line by the delimiter that gives a known column, and among those the most cells."""
    options = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        cells = next(csv.reader([text], delimiter=delimiter))
        options.append(Header(number, [c.replace('"', "") if c.startswith(' "') else c for c in cells], delimiter))
    return max(options, key=lambda option: (wanted.fit(option.names), len(option.names)))


def find_header(lines: list[Header], wanted: Wanted, place: str) -> Header:
    """The first line that names the wanted columns, unless a neighbour could as well be the header."""
    header = max(lines, key=lambda line: wanted.fit(line.names))
    if not (fit := wanted.fit(header.names)):
        likely = max(lines[:3], key=lambda line: min(2, line.width))
        raise wanted.missing(likely.names, f"{place} {likely.line}")
    index = lines.index(header)
    rivals = [line for line in lines[index + 1 : index + 2] if wanted.fit(line.names) >= fit]
    rivals = [line for line in rivals if line.width > header.width]
    # Under a line of the same shape, a cell such as "text" may be data.
    shape = (header.line - 1, header.delimiter, header.width, header.padded)
    rivals += [line for line in lines if (line.line, line.delimiter, line.width, line.padded) == shape and shape[2] > 1]
    if rivals:
        upper, lower = sorted([header, rivals[0]])
        raise ValueError(
            f"{place} {upper.line}: this line or line {lower.line} could be the header. Columns found: "
            f"{listing(upper.names)} or {listing(lower.names)}. Remove the title if there is one; otherwise name the "
            "column to use with --text_column, and quote the row's text."
        )
    return header


def table_records(
    header: Header, rows: Iterable[tuple[int, Sequence[object]]], wanted: Wanted, place: str, report: Report
) -> Iterator[Record]:
    """Name the cells of the numbered `rows` under a header. `place` is what comes before a number in a message."""
    names = [name.strip() for name in header.names]
    named = max(count for count, name in enumerate(names, 1) if name)
    needed = 1 + max(map(names.index, wanted.required(names, f"{place} {header.line}")), default=0)
    if wanted.any_of:  # every column is kept, so one whose name is taken gets its position too
        names = [f"{name}.{index + 1}" if name in names[:index] else name for index, name in enumerate(names)]
    for number in range(1, header.line):
        report.skip("above the header", f"{place} {number}")
    for number, cells in rows:
        where = f"{place} {number}"
        if not any(str(cell).strip() for cell in cells):
            yield where, None
        elif len(names) > 1 and cells == header.names:
            report.skip("repeating the header", where)
        elif len(cells) < needed:
            report.skip("with too few cells", where)
        elif any(str(cell).strip() for cell in cells[named:]):
            remedy = f"Put double quotes around text that contains {header.delimiter!r}." if header.delimiter else ""
            raise ValueError(
                f"{where}: {len(cells)} cells, but the header on line {header.line} names {named}. "
                f"Columns found: {listing(names)}. {remedy or 'Give every column a name.'}"
            )
        else:
            yield where, dict(zip(names[:named], chain(cells, repeat("")), strict=False))


def _parse(lines: Iterable[tuple[int, str]], header: Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    row: dict[int, str] = {}  # the lines of the row that is being read, by their numbers

    def feed() -> Iterator[str]:
        size = 0
        for number, text in lines:
            size = len(text) + 1 + (size if row else 0)
            if number in row or size > MAX_ROW_CHARS:
                problem = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
                raise ValueError(f"{path}, line {min([*row, number])}: {problem}. Close any open quote, or split it.")
            row[number] = text
            yield text + "\n"

    reader = csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(row) > 1 or header.delimiter not in ("\t", _NO_DELIMITER) or "expected after" not in str(error):
                raise ValueError(
                    f"{path}, line {min(row)}: the row's quotes do not pair up (line {max(row)}: {error}). "
                    'Put double quotes around the whole cell, and write "" for a quote inside it.'
                ) from None
            cells = row[min(row)].split(header.delimiter)  # such files often have no quoting: "Stop," she said.
        yield min(row), cells
        row.clear()
