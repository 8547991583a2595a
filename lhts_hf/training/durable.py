"""A Trainer that loses nothing: whole checkpoints, checked resumes, no silent overwrites, a save on Ctrl-C."""

import logging
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.data import Sampler
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import rotate_checkpoints

from ..files import explaining_write_errors
from ..hub.staging import holds_model, staged
from .checkpoint_files import STATISTICS_NAME, list_checkpoints, read_sealed, seal
from .hub_trainer import HubTrainer

logger = logging.getLogger(__name__)

_STAGING = "_saving-checkpoint"  # pushes to the Hub leave out names that begin with an underscore


class _SeededByEpoch(Sampler):
    """Grouping by length shuffles with torch's global generator, which a resumed run would find in another state."""

    def __init__(self, grouped: LengthGroupedSampler, seed: int) -> None:
        self.grouped, self.seed, self.epoch = grouped, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.grouped)

    def __iter__(self) -> Iterator[int]:
        self.grouped.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(self.grouped)


class DurableTrainer(HubTrainer):
    """Subclasses say what else a checkpoint holds, in `_run_record`, `_statistics` and `_restore`."""

    _staging: Path | None = None
    _signal: int | None = None
    _own_folders: frozenset[Path] = frozenset()
    _seconds = 0.0  # spent on training before the call of `train` that is under way, over all resumes
    _clock: float | None = None

    def _run_record(self) -> dict[str, Any]:
        raise NotImplementedError

    def _statistics(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _restore(self, folder: Path, record: dict[str, Any], statistics: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def _before_training(self) -> None:
        """Long work that should wait until the output folder and the checkpoint are found in order."""

    def _write_model(self, folder: Path, state_dict: Any) -> None:
        super()._save(str(folder), state_dict)

    def _seconds_spent(self) -> float:
        return self._seconds + (0 if self._clock is None else time.perf_counter() - self._clock)

    def _hardware(self) -> str:
        device, processes = self.args.device, self.args.world_size
        if device.type == "cpu":
            threads = processes * torch.get_num_threads()
            return f"{threads} CPU thread{'s' * (threads > 1)}"
        return f"{processes} x {torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type}"

    @staticmethod
    def _check_settings(folder: Path, saved: dict[str, Any], own: dict[str, Any]) -> None:
        for name, value in saved.items():
            if own.get(name) != value:
                raise ValueError(
                    f"{folder} was trained with `{name}` = {value!r}, and this run has {own.get(name)!r}. "
                    "Resume with the same setting, or load the checkpoint as the model of a new run."
                )

    def _sum_over_processes(self, tensor: Tensor) -> Tensor:
        if self.accelerator.num_processes == 1:
            return tensor.clone()
        return self.accelerator.reduce(tensor.to(self.args.device), "sum").to(tensor.device)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint` is a folder, or True for the last one in `output_dir`."""
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        checkpoint = self._claim_output_dir(resume_from_checkpoint)
        self._clock = time.perf_counter()
        try:
            self._before_training()
            with self._deferring_signals():
                return super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)
        finally:
            self._seconds, self._clock = self._seconds_spent(), None

    def _claim_output_dir(self, resume: Any) -> Path | None:
        """Check the checkpoint to resume from, and that the run will replace nothing unasked."""
        output_dir = Path(self.args.output_dir).resolve()
        existing, checkpoint = list_checkpoints(output_dir), None
        if resume is True and not existing:
            raise FileNotFoundError(f"There is no checkpoint in {output_dir} to resume from. Start without resuming.")
        if resume:
            checkpoint = existing[-1] if resume is True else Path(resume).resolve()
            self._restore(checkpoint, read_sealed(checkpoint), load_file(checkpoint / STATISTICS_NAME))
        continuing = checkpoint in existing
        in_the_way = existing[existing.index(checkpoint) + 1 :] if checkpoint and continuing else existing
        if not self.args.overwrite_output_dir:
            if in_the_way:
                raise FileExistsError(
                    f"{output_dir} already holds {in_the_way[-1].name}. Continue it with "
                    "`resume_from_checkpoint=True`, choose another `output_dir`, or set `overwrite_output_dir`."
                )
            if not continuing:
                self._refuse_to_replace(output_dir)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            for path in [*in_the_way, *output_dir.glob("_saving-*")]:
                shutil.rmtree(path)
        self._own_folders |= {output_dir}
        return checkpoint

    def _refuse_to_replace(self, folder: Path) -> None:
        if folder not in self._own_folders and holds_model(folder):
            raise FileExistsError(
                f"{folder} already holds a model. Choose another folder, or set `overwrite_output_dir`."
            )

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Note Ctrl-C and SIGTERM, to act on them at the end of the step. A second Ctrl-C stops at once."""

        def note(number: int, frame: Any) -> None:
            # Launchers pass on the terminal's signal, so with several processes one key press arrives twice.
            if self._signal == number == signal.SIGINT and self.accelerator.num_processes == 1:
                raise KeyboardInterrupt
            self._signal = number
            os.write(2, b"\nInterrupted. Finishing this step and saving a checkpoint.\n")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._signal = None
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        received = torch.tensor([self._signal == signal.SIGINT, self._signal == signal.SIGTERM]).long()
        interrupted, terminated = self._sum_over_processes(received).tolist()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if interrupted or terminated:
            self._save_checkpoint(self.model_wrapped, None)
            logger.warning("Saved step %d. Continue with `resume_from_checkpoint=True`.", self.state.global_step)
            raise KeyboardInterrupt if interrupted else SystemExit(128 + signal.SIGTERM)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return _SeededByEpoch(sampler, seed) if isinstance(sampler, LengthGroupedSampler) else sampler

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging) if self._staging else super()._get_output_dir(trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Write the checkpoint in another folder and rename it, so that a checkpoint-N folder is always whole."""
        self._check_finite_weights()
        run_dir, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        written, final = run_dir / _STAGING / name, run_dir / name
        push, best = self.args.push_to_hub, self.state.best_model_checkpoint
        self._staging, self.args.push_to_hub = written.parent, False
        try:
            with explaining_write_errors(final):
                written.mkdir(parents=True, exist_ok=True)
                super()._save_checkpoint(model, trial)
                if self.state.best_model_checkpoint != best:
                    best = str(final)
                self.state.best_model_checkpoint = best
                self.accelerator.wait_for_everyone()
                if self.args.should_save:
                    self._publish_checkpoint(written, final)
        finally:
            self._staging, self.args.push_to_hub, self.state.best_model_checkpoint = None, push, best
            if self.args.should_save:
                shutil.rmtree(written.parent, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        if push:
            self._push_checkpoint(final)
        if self.args.should_save:
            rotate_checkpoints(str(run_dir), self.args.save_total_limit, best_model_checkpoint=best)

    def _publish_checkpoint(self, written: Path, final: Path) -> None:
        self.state.save_to_json(str(written / TRAINER_STATE_NAME))
        if final.exists():  # this step was saved already, and only the log can have changed
            os.replace(written / TRAINER_STATE_NAME, final / TRAINER_STATE_NAME)
            return
        if not self.args.save_only_model:
            save_file(self._statistics(), written / STATISTICS_NAME)
        seal(written, self._run_record())
        written.rename(final)

    def _check_finite_weights(self) -> None:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        shards = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in trained]
        if self._sum_over_processes(torch.tensor([sum(not shard.isfinite().all() for shard in shards)])):
            raise FloatingPointError(
                "The weights are no longer finite, so they were not saved. Lower `learning_rate`, and resume from "
                "the last checkpoint."
            )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir).resolve()
        if self._staging or not self.args.should_save:
            return self._write_model(folder, state_dict)
        if not self.args.overwrite_output_dir:
            self._refuse_to_replace(folder)
        with staged(folder) as temporary:
            self._write_model(temporary, state_dict)
        self._own_folders |= {folder}
