"""Keep clean rows in an Arrow file named after the content that they came from."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa

from .columns import Row, schema_of, size_of
from .report import Report

_BATCH_ROWS = 10_000
_BATCH_CHARS = 4_000_000
# A new version of any of these may read the same file differently.
_READER_MODULES = ("caching", "columns", "csv_records", "decoding", "formats", "json_records", "report")


def cache_path(files: Iterable[Path], settings: object) -> Path:
    """Name the cache by the bytes of `files`, as sizes and modification times can survive an edit."""
    key = hashlib.sha256(repr(settings).encode())
    for path in chain((Path(__file__).with_name(f"{name}.py") for name in _READER_MODULES), files):
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        key.update(digest.digest())
    return Path(datasets.config.HF_DATASETS_CACHE) / "lhts_hf" / key.hexdigest()[:32] / "rows.arrow"


def write_cache(path: Path, rows: Iterator[Row], report: Report) -> None:
    """Write `rows`, and the `report` that reading them fills in. No other process sees a partial file."""
    first = next(rows)
    schema = schema_of(first)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft_rows, draft_report = (path.with_name(f"{uuid.uuid4().hex}.tmp") for _ in range(2))
    try:
        with draft_rows.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in _batches(chain([first], rows)):
                writer.write_table(pa.Table.from_pylist(batch, schema))
        draft_report.write_text(json.dumps(asdict(report)), encoding="utf-8")
        draft_report.replace(path.with_suffix(".json"))
        if not path.exists():
            draft_rows.replace(path)
    finally:
        draft_rows.unlink(missing_ok=True)
        draft_report.unlink(missing_ok=True)


def read_cache(path: Path) -> tuple[datasets.Dataset, Report]:
    report = Report(**json.loads(path.with_suffix(".json").read_text(encoding="utf-8")))
    return datasets.Dataset.from_file(str(path)), report


def is_cached(path: Path) -> bool:
    return path.exists() and path.with_suffix(".json").exists()


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
