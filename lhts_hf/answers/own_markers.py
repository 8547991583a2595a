"""Markers that users write: `function(reply, answers)`, which may take the row as a third argument."""

import inspect
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..data.report import shorten
from .texts import read_short_answer

MarkerFunction = Callable[..., Any]


@lru_cache(maxsize=8)
def _load(name: str, folder: str, version: object) -> MarkerFunction:
    """`version` only keeps the cache from serving a file that has changed."""
    place, _, attribute = name.rpartition(":")
    sys.path.insert(0, folder)
    try:
        function = runpy.run_path(place)[attribute] if place.endswith(".py") else resolve_name(name)
        inspect.signature(function)
    except (Exception, SystemExit) as error:  # the user's code can fail in any way
        raise ValueError(
            f"--marker {name} could not be loaded ({error!r}). Give file.py:name or module:name."
        ) from error
    finally:
        sys.path.remove(folder)
    if folder not in sys.path:
        sys.path.append(folder)  # for what the function imports when it is called, without hiding any library
    return function


def load_marker(name: str) -> MarkerFunction:
    """The function that `file.py:name` or `module:name` names. It can import what lies beside it."""
    file = Path(name.rpartition(":")[0]).absolute()
    if file.suffix == ".py" and file.is_file():
        return _load(name, str(file.parent), file.read_bytes())
    return _load(name, str(Path.cwd()), None)


def marker_name(function: MarkerFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


def call_marker(
    function: MarkerFunction, reply: str, answers: Sequence[str], row: Mapping[str, object]
) -> tuple[float, str | None, bool]:
    """The function's score, the reply's answer, and whether the function gave that answer itself."""
    name = marker_name(function)
    count = 3 if len(inspect.signature(function).parameters) > 2 else 2
    try:
        result = function(*(reply, list(answers), dict(row))[:count])
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"the marker {name}(reply, answers) failed on the reply {shorten(reply)}: {error!r}."
        ) from error
    has_answer = isinstance(result, tuple) and len(result) == 2
    score, answer = result if has_answer else (result, read_short_answer(reply))
    score = score.item() if getattr(score, "ndim", None) == 0 else score  # of NumPy or torch
    if not isinstance(score, Real) or not 0 <= float(score) <= 1:
        raise ValueError(f"the marker {name} must return True, False or a score from 0 to 1, not {shorten(result)}.")
    return float(score), None if answer is None else str(answer), has_answer
