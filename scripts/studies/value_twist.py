"""Does siblings' value estimate W help the particles of an untrained model, as their twist?

A short run on siblings fits W, and its adapter is not used. Particles then run with and without the twist. Their mean
log Z-hat is a lower bound on the tempered ELBO of their replies.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import compare_sources
import numpy as np
import torch
from particle_gains import MODEL
from peft import LoraConfig
from precision import DTYPE
from safetensors.torch import load_file

from lhts_hf import LLM, LHTSForCausalLM, LHTSTrainer, LHTSTrainingArguments
from lhts_hf.backends.torch.predictor import decode
from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.core.estimators import SiblingEstimator
from lhts_hf.core.intervals import mean, show
from lhts_hf.data.options import PromptOptions
from lhts_hf.data.question_files import read_questions
from lhts_hf.files import Json
from lhts_hf.model.prefix import pad_left
from lhts_hf.sampling.length import length_costs
from lhts_hf.sampling.loop import Extension, Prediction
from lhts_hf.sampling.particles import DistinctParticles, Particles
from lhts_hf.sampling.rules import Rules
from lhts_hf.sampling.vocabulary import temper
from lhts_hf.training.checkpoint_files import STATISTICS_NAME
from lhts_hf.training.siblings import with_middle_state
from lhts_hf.training.sources import SIBLINGS

T = 0.5
BATCH = 40
CHARACTERS: Json = {"max_new_tokens": 48, "max_steps": 60, "per_device_train_batch_size": 16, "length_policy": "exact"}
CHAT: Json = {"max_new_tokens": 32, "max_steps": 40, "per_device_train_batch_size": 32, "bf16": DTYPE == "bfloat16"}


@dataclass
class TwistedParticles(DistinctParticles):
    """Multiplies the priority of each particle's children by exp(W), if there is an estimator."""

    estimator: SiblingEstimator | None = None

    def step(self, state: Particles, prediction: Prediction) -> tuple[Particles, Extension]:
        if self.estimator is not None:
            log_s = temper(prediction.log_p, prediction.temperatures)[1].float()
            index = torch.full(log_s.shape, state.live.tokens.shape[2])
            future = self.estimator.predict_future(prediction.hidden, log_s, prediction.temperatures, index)
            state = state._replace(twists=state.twists.masked_scatter(state.live.filled, future.double()))
        return super().step(state, prediction)


def fit(model: LHTSForCausalLM, prompts: list[list[int]], settings: Json) -> SiblingEstimator:
    rows = [{"input_ids": prompt, "labels": [-100] * len(prompt)} for prompt in prompts]
    settings = {"sample_source": "siblings", "samples_per_prompt": 1, "neutral_repeats": 0, **settings}
    with tempfile.TemporaryDirectory() as folder:
        args = LHTSTrainingArguments(folder, temperatures=[T], use_cpu=True, **settings)
        trainer = LHTSTrainer(model, args, train_dataset=rows, peft_config=LoraConfig(r=1, target_modules="all-linear"))
        trainer.train()
        statistics = load_file(Path(folder, f"checkpoint-{args.max_steps}", STATISTICS_NAME))
    width = model.config.text_config.hidden_size
    estimator = SiblingEstimator(SIBLINGS.horizon, settings["max_new_tokens"], bins=1, width=width)
    for name, part in estimator.statistics.items():
        part.state = {key: statistics[f"{name}.{key}"] for key in part.state}
    return estimator


def measure(
    model: LHTSForCausalLM, prompts: list[list[int]], length: int, size: int, estimator: SiblingEstimator | None
) -> np.ndarray:
    """Return each prompt's log Z-hat, and its cost in rows."""
    torch.manual_seed(0)
    results = []
    for begin in range(0, len(prompts), BATCH):
        rows = pad_left(prompts[begin : begin + BATCH], model.config.start_token_id)
        temperatures = torch.full((len(rows.input_ids),), T)
        rules = Rules(length, model.end_token_ids, length_costs=length_costs(model.config, temperatures))
        method = TwistedParticles(size, rules, estimator=estimator)
        state = decode(method, rows.at(temperatures), with_middle_state(model.reference()))
        results.append(np.stack([state.ended.log_total, state.rows_run]))
    return np.concatenate(results, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--text8", type=Path, help="Use the character model, and this text.")
    data.add_argument("--chats", nargs=2, metavar=("PROMPTS", "HELD_OUT"), help="Use the chat model.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4], help="The numbers of particles.")
    options = parser.parse_args()
    reuse_freed_memory()
    if options.text8:
        model, training, held_out = compare_sources.load(options.text8)
    else:
        model = LHTSForCausalLM.from_base(MODEL)
        ask = LLM(model).runner.ask
        files = (read_questions(name, PromptOptions(chat=True)) for name in options.chats)
        training, held_out = ([prompt.tokens for prompt in ask(*file)] for file in files)
    settings = CHARACTERS if options.text8 else CHAT
    start = time.process_time()
    estimator = fit(model, training, settings)
    print(f"Fitting W took {time.process_time() - start:.0f} seconds.")
    print("| Particles | The twist's gain | Rows without it | Rows with it |")
    for size in options.sizes:
        with torch.no_grad(), torch.autocast("cpu", enabled=settings.get("bf16", False)):
            plain, twisted = (
                measure(model, held_out, settings["max_new_tokens"], size, own) for own in (None, estimator)
            )
        print(f"| {size} | {show(mean(twisted[0] - plain[0]))} | {plain[1].mean():.0f} | {twisted[1].mean():.0f} |")


if __name__ == "__main__":
    main()
