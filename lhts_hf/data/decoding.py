"""Turn a file's bytes into text, a bounded piece at a time, whatever its encoding and line endings."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .report import Report

BLOCK_BYTES = 1 << 16

# The little-endian UTF-32 mark starts with the UTF-16 one, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Accented letters and punctuation in UTF-8, which mean nothing when read as Windows-1252.
_TYPICAL_UTF8 = re.compile(rb"[\xc2\xc3][\xa0-\xbf]|\xe2\x80[\x80-\xbf]")
_UP_TO_LAST_SPACE = re.compile(r".+(?=\s)")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file for reading, unpacking it if it is gzip."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: the gzip data is damaged or cut short ({error}). Fetch it again.") from None


def read_chunks(path: Path, report: Report) -> Iterator[str]:
    """Yield the file's text in chunks, with every line ending as "\\n" and no byte-order mark.

    Without a mark, the choice between UTF-8 and Windows-1252 waits for the first byte outside ASCII,
    so that the file is read only once.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    with open_bytes(path) as file:
        block = file.read(BLOCK_BYTES)
        encoding = _encoding_from_start(block, path)
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        while True:
            if encoding is None and not block.isascii():
                block += file.read(BLOCK_BYTES)
                encoding = _utf8_or_windows(block)
                decoder = codecs.getincrementaldecoder(encoding)()
                if encoding == "cp1252":
                    report.note("not UTF-8, so read as Windows-1252.", str(path))
            if encoding == "cp1252" and (mixed := _TYPICAL_UTF8.search(block)):
                line += block.count(b"\n", 0, mixed.start())
                raise ValueError(f"{path}, line {line}: UTF-8 is mixed with another encoding. Save it all as UTF-8.")
            try:
                text = newlines.decode(decoder.decode(block, final=not block), final=not block)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                raise ValueError(
                    f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}. The file "
                    "is damaged, mixes encodings or uses one other than UTF-8, UTF-16 and Windows-1252. "
                    "Save it as UTF-8."
                ) from None
            if text:
                line += text.count("\n")
                yield text
            if not block:
                return
            block = file.read(BLOCK_BYTES)


def read_lines(path: Path, report: Report, max_chars: int) -> Iterator[tuple[int, str]]:
    """Yield (line number, text without its ending). A line over `max_chars` comes in pieces under one number."""
    number = 1
    held: list[str] = []
    size = 0
    for chunk in read_chunks(path, report):
        for index, part in enumerate(chunk.split("\n")):
            if index:
                yield number, "".join(held)
                number, held, size = number + 1, [], 0
            # Files joined with `cat` keep their byte-order marks at the start of a line.
            held.append(part if size else part.lstrip("\ufeff"))
            size += len(held[-1])
            while size > max_chars:
                text = "".join(held)
                cut = _last_space(text, max_chars)
                yield number, text[:cut]
                held, size = [text[cut:]], size - cut
    if size:
        yield number, "".join(held)


def _last_space(text: str, limit: int) -> int:
    """Where to cut: before the last whitespace up to `limit`, or at `limit` if there is none."""
    match = _UP_TO_LAST_SPACE.match(text, 0, limit + 1)
    return match.end() if match else limit


def _encoding_from_start(block: bytes, path: Path) -> str | None:
    for mark, encoding in _MARKS:
        if block.startswith(mark):
            return encoding
    even, odd = block[0::2].count(0), block[1::2].count(0)
    if max(even, odd) > max(1, len(block) // 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > 2 + len(block) // 1000:
        raise ValueError(f"{path}: this is a binary file, not text. Export the data as UTF-8 text, CSV or JSON Lines.")
    return None


def _utf8_or_windows(sample: bytes) -> str:
    """Choose Windows-1252 only where it is plausible; otherwise decoding as UTF-8 reports the first bad byte."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample, final=len(sample) < 2 * BLOCK_BYTES)
    except UnicodeDecodeError:
        # Western text has lone accented letters. Whole words outside ASCII are Cyrillic, Greek, CJK and so on.
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
        if 2 * sum(run for run in runs if run > 3) < sum(runs) and not _TYPICAL_UTF8.search(sample):
            return "cp1252"
    return "utf-8"
