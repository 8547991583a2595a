"""The tempered ELBO during training."""

from typing import Any

from transformers import TrainerCallback

from ..data.preparing import as_dataset
from ..options import check_whole, checked_temperatures
from .comparison import length_cost
from .intervals import by_prompt, mean
from .prompts import prompts_from_model, prompts_from_rows
from .samplers import Draws, Experiment, Sampler

_PROMPT_LENGTH = 11


class TemperedELBOCallback(TrainerCallback):
    """Logs `elbo_gain`, the nats gained over myopic sampling at the same T, and `elbo_gain_standard_error`.

    It uses the same prompts and random numbers every time, and leaves the training run unchanged.

    Args:
        trainer: the `LHTSTrainer` to log to. Add the callback with `trainer.add_callback`.
        prompts: texts, or rows as in training. By default they are sampled from the base model.
        every_steps: how often to measure. The last step is measured too.
    """

    def __init__(
        self,
        trainer: Any,
        prompts: Any = None,
        *,
        long_horizon_temperature: float = 0.8,
        every_steps: int = 50,
        num_prompts: int = 128,
        samples_per_prompt: int = 1,
        max_new_tokens: int = 16,
    ) -> None:
        (self.temperature,) = checked_temperatures("long_horizon_temperature", long_horizon_temperature)
        counts = {
            "every_steps": every_steps,
            "samples_per_prompt": samples_per_prompt,
            "max_new_tokens": max_new_tokens,
        }
        for name, value in counts.items():
            check_whole(name, value, 1)
        if trainer.is_fsdp_enabled:
            raise ValueError("TemperedELBOCallback does not support FSDP. Run `lhts evaluate` on a checkpoint.")
        self.trainer, self.every_steps, self.samples_per_prompt = trainer, every_steps, samples_per_prompt
        model, tokenizer = trainer.model, trainer.processing_class
        if prompts is None:
            ids = prompts_from_model(model, num_prompts, _PROMPT_LENGTH, max_new_tokens, trainer.args.seed)
        else:
            if isinstance(prompts, list):
                prompts = [{"prompt": row} if isinstance(row, str) else row for row in prompts]
            ids = prompts_from_rows(model, tokenizer, as_dataset(prompts), num_prompts, _PROMPT_LENGTH, max_new_tokens)
        if len(ids) < 2:
            raise ValueError("A standard error needs at least 2 prompts. Give more.")
        self.experiment = Experiment(model, ids, max_new_tokens, model.end_token_ids)
        self.baseline: Draws | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self.every_steps and state.global_step < state.max_steps:
            return
        experiment = self.experiment
        with self.trainer.accelerator.autocast():
            self.baseline = self.baseline or experiment.draw(Sampler(None, self.temperature), self.samples_per_prompt)
            draws = experiment.draw(Sampler(self.temperature), self.samples_per_prompt)
        target = (self.temperature, length_cost(experiment.model, experiment.prompts, self.temperature))
        gain = mean(by_prompt(draws.elbo(*target) - self.baseline.elbo(*target), len(experiment.prompts)))
        if gain is not None:
            should_log = control.should_log  # logging clears it, and the step's own log is still to come
            self.trainer.log({"elbo_gain": gain["value"], "elbo_gain_standard_error": gain["standard_error"]})
            control.should_log = should_log
            sizes = {"num_prompts": len(experiment.prompts), "max_new_tokens": experiment.max_new_tokens}
            watched = {"long_horizon_temperature": self.temperature, "gain": gain, **sizes}
            experiment.model.config.card = {**(experiment.model.config.card or {}), "watched": watched}
