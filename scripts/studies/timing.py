"""Timing calls against each other. A call must not return before its device has finished."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from lhts_hf.evaluation.intervals import Estimate, mean


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def latencies(calls: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, Estimate | None]:
    """Each call's time over the first one's. They take turns, so that drift affects all alike.

    A call is given the round's number. One more round comes first, to warm up the kernels.
    """
    times = np.array([[seconds(partial(call, turn)) for call in calls.values()] for turn in range(rounds + 1)])[1:]
    return {name: mean(column / times[:, 0]) for name, column in zip(calls, times.T, strict=True)}
