"""Runs that are killed at chosen moments, each in a process of its own. Usage: FOLDER MOMENT..."""

import os
import signal
import sys
from pathlib import Path

import tiny
import torch
from transformers import TrainerCallback

from lhts_hf.training import durable

SETTINGS = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "disable_dropout": False}


def make(folder, **settings):
    """Samples from prompts, with dropout on, over more than one epoch."""
    parts = {"peft_config": tiny.lora(lora_dropout=0.1)}
    settings = {"sample_source": "myopic", "temperature_range": (0.5, 1.1), **SETTINGS, **settings}
    return tiny.trainer(folder, None, tiny.rows(20), parts=parts, per_device_train_batch_size=4, **settings)


def run(folder, moment):
    trainer = make(folder)

    def kill_in(owner, name):
        original = getattr(owner, name)

        def deadly(*args, **kwargs):
            if trainer.state.global_step == 4:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        setattr(owner, name, deadly)

    class Signal(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                os.kill(os.getpid(), getattr(signal, moment))

    places = {"writing": (torch, "save"), "sealing": (durable, "seal"), "rotating": (durable, "rotate_checkpoints")}
    if moment in places:
        kill_in(*places[moment])
    else:
        trainer.add_callback(Signal())
    trainer.train()


if __name__ == "__main__":
    from multiprocessing import get_context

    for moment in sys.argv[2:]:
        child = get_context("fork").Process(target=run, args=(Path(sys.argv[1], moment), moment))
        child.start()
        child.join()
