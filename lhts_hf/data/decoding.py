"""Open a file as text, whatever its compression, encoding and line endings."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from bs4 import UnicodeDammit

from .report import Report

BLOCK_BYTES = 1 << 16
_ZSTANDARD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # the second is how pzstd begins


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file for reading, unpacking it if it is gzip or Zstandard."""
    with path.open("rb") as file:
        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        if not is_gzip and not file.peek(4).startswith(_ZSTANDARD):
            yield file
            return
        try:
            yield gzip.GzipFile(fileobj=file) if is_gzip else io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path}: the packed data is damaged or cut short ({error}). Fetch it again.") from None


@contextmanager
def open_text(path: Path, report: Report) -> Iterator[io.TextIOWrapper]:
    with open_bytes(path) as file:
        sample = file.read(BLOCK_BYTES)
        unicode = json.detect_encoding(sample)
        # ASCII says nothing about the encoding, so the sample is the first other block, up to a character's end.
        while sample.isascii() and (block := file.read(BLOCK_BYTES)):
            sample = block
        decoder = codecs.getincrementaldecoder(unicode)("ignore")
        decoder.decode(sample)
        while decoder.getstate()[0] and (byte := file.read(1)):
            decoder.decode(byte)
            sample += byte
    encoding = UnicodeDammit(sample or b" ", [unicode], user_encodings=["windows-1252"]).original_encoding
    if not str(encoding).startswith("utf"):
        report.note(f"not UTF-8, so read as {encoding}. If its letters come out wrong, save it as UTF-8.", str(path))
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end]
            raise ValueError(f"{path}: the end of {near!r} is not valid {encoding}. Save it all as UTF-8.") from None


def read_lines(path: Path, report: Report, max_chars: int) -> Iterator[tuple[int, str]]:
    """Yield (line number, text). A line over `max_chars` comes in pieces, cut at whitespace, under one number."""
    number = 1
    rest = ""
    with open_text(path, report) as file:
        while line := rest + file.readline(max_chars + 1 - len(rest)):
            text = line.removesuffix("\n")
            cut = len(text)
            if cut > max_chars:
                cut = words.end() if (words := re.match(r".+(?=\s)", text)) else max_chars
            yield number, text[:cut].lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
            rest = text[cut:]
            number += not rest
