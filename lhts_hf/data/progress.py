"""Progress bars of the datasets library, only for work that takes long."""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets

_QUICK_BYTES = 2_000_000  # about two seconds of tokenizing


@contextmanager
def bars_if_large(size_in_bytes: float) -> Iterator[None]:
    hides = size_in_bytes < _QUICK_BYTES and not datasets.are_progress_bars_disabled()
    if hides:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            datasets.enable_progress_bars()
