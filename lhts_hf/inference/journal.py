"""Batches of results on disk as they come, so that an interrupted evaluation goes on where it stopped."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from ..files import Json, explaining_write_errors
from ..lm.load_versions import check_version

FORMAT_VERSION = 1
_Record = TypeVar("_Record")


def batch_seed(seed: int, place: int) -> int:
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])


def digest(contents: object) -> str:
    """A short stand-in for a run's inputs in its identity."""
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


class Journal:
    """A JSON Lines file: what the run is, and then one line for each batch. A run uses `map` or `recall`, not both."""

    def __init__(self, path: Path, identity: Json) -> None:
        self.path = path
        self.identity = json.loads(json.dumps(identity))
        whole = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""  # a kill can leave half a line
        self.batches = self._read(whole) if whole else []
        self._size = len(whole) + 1 if whole else 0

    def _read(self, data: bytes) -> list[list[Any]]:
        remedy = "Delete it to start again, or choose another --output."
        try:
            header, *batches = map(json.loads, data.split(b"\n"))
            version = int(header["format_version"])
            earlier = dict(header["identity"])
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{self.path}, the progress of an earlier run, is damaged. {remedy}") from None
        check_version(version, FORMAT_VERSION, self.path)
        if changed := [key for key, value in earlier.items() if self.identity.get(key) != value]:
            raise ValueError(f"{self.path} is the progress of a run that differs in {', '.join(changed)}. {remedy}")
        return batches

    def _append(self, entry: object) -> None:
        if not self._size:
            self._write({"format_version": FORMAT_VERSION, "identity": self.identity})
        self._write(entry)

    def _write(self, entry: object) -> None:
        with explaining_write_errors(self.path), self.path.open("ab") as file:
            file.truncate(self._size)
            self._size += file.write(json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    @cached_property
    def _by_key(self) -> dict[str, Json]:
        return {json.dumps(key): value for key, value in self.batches}

    def recall(self, key: object, compute: Callable[[], Json]) -> Json:
        """What is stored under `key`. If nothing is, it is computed and stored."""
        name = json.dumps(key)
        if name not in self._by_key:
            self._by_key[name] = compute()
            self._append([key, self._by_key[name]])
        return self._by_key[name]

    def map(
        self, measure: Callable[..., list[_Record]], items: Sequence[object], batch_size: int, seed: int
    ) -> list[_Record]:
        """One record for each item, from `measure(batch, seed)`. A batch's seed depends only on its place."""
        done = sum(map(len, self.batches))
        with tqdm(total=len(items), initial=done, desc="Measuring", unit="item") as progress:
            for begin in range(done, len(items), batch_size):
                self.batches.append(measure(items[begin : begin + batch_size], batch_seed(seed, begin)))
                self._append(self.batches[-1])
                progress.update(len(self.batches[-1]))
        return [record for batch in self.batches for record in batch]
