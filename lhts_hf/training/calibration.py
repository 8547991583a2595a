"""Calibrating the neutral length policy before the first step, with lines of progress if that is slow."""

import time
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import torch

from ..data.preparing import collate
from ..data.tokenizing import Row
from ..lm.particles_length import CALIBRATION_SAMPLES, COST_GRID, CostTable, calibrate_costs, interpolate_costs
from .batch_maker import BatchMaker

_TEMPERATURES_AT_ONCE = 2
_REFINING_PROMPTS = 128
_REFINED_AT_ONCE = 32
_PATIENCE = 5  # seconds between lines


def calibrate(batches: BatchMaker, rows: Iterable[Row], say: Callable[[str], None]) -> CostTable:
    """mu_T at each temperature of the grid, from the prompts of the first `rows`.

    Over a long horizon an error in the cost moves the outputs' length. So for the sources that look far ahead, the
    table is then rescaled to agree with a sample of each of many prompts, at the T that has the most to gain.
    """
    is_far_sighted = batches.source.is_far_sighted
    first = list(islice(rows, _REFINING_PROMPTS if is_far_sighted else CALIBRATION_SAMPLES))
    strongest = batches.scorer.schedule.strongest
    parts = [
        (first[:CALIBRATION_SAMPLES], COST_GRID[begin : begin + _TEMPERATURES_AT_ONCE], CALIBRATION_SAMPLES)
        for begin in range(0, len(COST_GRID), _TEMPERATURES_AT_ONCE)
    ]
    for begin in range(0, len(first), _REFINED_AT_ONCE) if is_far_sighted else ():
        parts.append((first[begin : begin + _REFINED_AT_ONCE], (strongest,), _REFINED_AT_ONCE))
    found = []
    said = time.monotonic()
    for done, (own, grid, count) in enumerate(parts, 1):
        found += calibrate_costs(batches.model, batches.prompts(collate(own)), grid, count)["costs"]
        if time.monotonic() - said > _PATIENCE:
            say(f"calibrating the length cost, part {done}/{len(parts)}")
            said = time.monotonic()
    table = {"temperatures": list(COST_GRID), "costs": found[: len(COST_GRID)]}
    rough = float(interpolate_costs(table, torch.tensor([strongest])))
    if is_far_sighted and rough:
        table["costs"] = [cost * float(np.mean(found[len(COST_GRID) :])) / rough for cost in table["costs"]]
    return table
