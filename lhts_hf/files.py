"""Writing files so that a failure leaves what was there before."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

Json = dict[str, Any]  # a stored document, or a part of one

SCRATCH_PREFIX = "_saving-"  # pushes to the Hub leave out names that begin with an underscore
_WRITE_ERRORS = (OSError, SafetensorError, RuntimeError)  # torch.save reports a full disk as a RuntimeError


@contextmanager
def explaining_write_errors(target: Path) -> Iterator[None]:
    """Turn a failure to write `target` into one OSError with the remedy."""
    try:
        yield
    except _WRITE_ERRORS as error:
        if isinstance(error, FileExistsError) or isinstance(error.__cause__, _WRITE_ERRORS):
            raise
        raise OSError(
            f"Could not save to {target}: {error}. Check that the disk is not full and the folder is writable. "
            "Earlier files are unchanged."
        ) from error


def _follow_umask(folder: Path) -> None:
    """Give weights the mode of any new file. safetensors writes them through a private temporary file."""
    for path in folder.rglob("*.safetensors"):
        sample = path.with_suffix(".mode")
        sample.touch()  # reading the umask itself would change it for other threads
        with suppress(PermissionError):  # some file systems have no modes
            shutil.copymode(sample, path)
        sample.unlink()


@contextmanager
def writing_into(folder: Path, last: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, and move its entries into `folder` once all are written, those named in `last` last.

    An entry replaces the one of its name. A symbolic link is replaced too, and never written through.
    """
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
            yield Path(scratch)
            _follow_umask(Path(scratch))
            for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name in last):
                target = folder / path.name
                if path.is_dir() and target.is_symlink():
                    target.unlink()
                elif path.is_dir():
                    shutil.rmtree(target, ignore_errors=True)
                os.replace(path, target)


def write_text(path: Path, text: str) -> None:
    """Replace `path` only once all of `text` is written."""
    with writing_into(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")


@contextmanager
def locked(target: Path, lock_file: Path) -> Iterator[None]:
    """Be the only run that writes `target`. The system frees the lock of a process that is killed."""
    lock = FileLock(lock_file, blocking=False, thread_local=False)
    with explaining_write_errors(target), suppress(Timeout):
        lock.acquire()
    if not lock.is_locked:
        raise FileExistsError(f"{target} is in use by another run. Wait for that to end, or choose another output.")
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            lock_file.unlink()
        lock.release()
