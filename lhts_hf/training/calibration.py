"""Calibrate the neutral length policy before the first step, and print its progress if that is slow."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch

from ..backends.torch.length_costs import CALIBRATION_SAMPLES, measure_costs
from ..backends.torch.predictor import decode
from ..backends.torch.traces import Replies
from ..data.preparing import collate
from ..data.tokenizing import Row
from ..sampling.length import CostTable, interpolate_costs
from .batch_maker import BatchMaker

# Between these, a straight line errs by less than the noise of the samples does.
_GRID = (0.1, 0.55, 0.85, 1.1, 1.5)
_REFINING_PROMPTS = 128
_REFINING_SHARE = 1 / 8  # of the replies that the run will sample, at most
_REFINED_AT_ONCE = 32
_PATIENCE = 30  # This many seconds pass between lines of progress.


@dataclass
class _Progress:
    say: Callable[[str], None]
    parts: int
    part: int = 0
    tokens: int = 0
    said: float = field(default_factory=time.monotonic)

    def on_step(self, state: Replies) -> None:
        self.tokens += len(state.trace.running)
        if time.monotonic() - self.said > _PATIENCE:
            self.say(f"calibrating the length cost, part {self.part}/{self.parts}, {self.tokens:,} tokens so far")
            self.said = time.monotonic()


def calibrate(batches: BatchMaker, rows: Iterable[Row], run_rows: float, say: Callable[[str], None]) -> CostTable:
    """Measure the length cost mu_T at each temperature of the grid, on the prompts of the first `rows`.

    Over a long horizon an error in the cost moves the outputs' length. So for the sources that look far ahead, the
    table is then rescaled to agree with a sample of each of many prompts, at the T that has the most to gain. A
    short run moves little, so there are fewer of these if it trains on few rows in all, which is `run_rows`.
    """
    model = batches.model
    replies = run_rows * (
        batches.options.num_particles if batches.source.pooled else batches.options.samples_per_prompt
    )
    wanted = min(_REFINING_PROMPTS, _REFINING_SHARE * replies) if batches.source.is_far_sighted else 0
    refining = int(wanted // _REFINED_AT_ONCE) * _REFINED_AT_ONCE
    first = list(islice(rows, max(refining, CALIBRATION_SAMPLES)))
    beginnings = range(0, min(refining, len(first)), _REFINED_AT_ONCE)
    progress = _Progress(say, parts=1 + len(beginnings))
    run = partial(decode, p=batches.scorer.reference(), on_step=progress.on_step)

    def measure(own: list[Row], grid: Sequence[float], count: int) -> CostTable:
        progress.part += 1
        prompts = batches.prompts(collate(own))
        return measure_costs(run, prompts, model.config.context_length, model.end_token_ids, grid, count)

    table = measure(first[:CALIBRATION_SAMPLES], _GRID, CALIBRATION_SAMPLES)
    strongest = batches.scorer.schedule.strongest
    found = [measure(first[begin : begin + _REFINED_AT_ONCE], [strongest], _REFINED_AT_ONCE) for begin in beginnings]
    rough = float(interpolate_costs(table, torch.tensor([strongest])))
    if found and rough:
        factor = float(np.mean([part["costs"] for part in found])) / rough
        table["costs"] = [cost * factor for cost in table["costs"]]
    return table
