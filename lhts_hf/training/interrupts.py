"""Ctrl-C and SIGTERM during training: finish the step, save a checkpoint, and then stop."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _stop_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class SaveOnSignal(TrainerCallback):
    """A signal to any one process stops all of them, at the same step."""

    def __init__(self, sum_over_processes: Callable[[Tensor], Tensor], processes: int) -> None:
        self.sum_over_processes = sum_over_processes
        self.processes = processes
        self.received: int | None = None
        self.stop: BaseException | None = None
        self.has_nothing_to_save = False

    def _note(self, number: int, frame: object) -> None:
        if self.has_nothing_to_save:
            raise _stop_for(number)
        # A second Ctrl-C stops at once, but under a launcher, which passes signals on, one key press arrives twice.
        if self.received == number == signal.SIGINT and self.processes == 1:
            raise KeyboardInterrupt
        self.received = number
        os.write(2, b"\nInterrupted. Finishing this step and saving a checkpoint.\n")

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self.received = self.stop = None
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def stopping_at_once(self) -> Iterator[None]:
        """For work before the first step, when a checkpoint would hold nothing."""
        self.has_nothing_to_save = True
        try:
            yield
        finally:
            self.has_nothing_to_save = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        own = torch.tensor([self.received == number for number in _SIGNALS]).long()
        interrupted, terminated = self.sum_over_processes(own).tolist()
        if interrupted or terminated:
            self.stop = _stop_for(signal.SIGINT if interrupted else signal.SIGTERM)
            control.should_save = True
            control.should_evaluate &= args.save_strategy != "best"  # its result would decide whether to save

    on_epoch_end = on_step_end

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.stop is not None:
            logger.warning("Saved step %d. Continue with `resume_from_checkpoint=True`.", state.global_step)
            raise self.stop
