"""The tempered ELBO during training."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..core.intervals import by_prompt, mean
from ..data.preparing import as_dataset
from ..data.prompting import Prompter, PromptOptions
from ..data.question_files import read_questions
from ..data.tokenizing import Row
from ..inference.prompts import prompts_from_rows
from ..lm.sampling_params import SamplingParams
from ..options import check_whole, one_temperature
from ..training.trainer import LHTSTrainer
from .elbo import ElboSampler, Samples, prompts_from_model

PROMPT_LENGTH = 11


class TemperedELBOCallback(TrainerCallback):
    """Logs `elbo_gain`, the nats gained over myopic sampling at the same T, with its error and margin.

    Those are `elbo_gain_standard_error`, and `elbo_gain_margin` for a 95% interval.
    It uses the same prompts and random numbers every time, and leaves the training run unchanged.

    Args:
        trainer: the `LHTSTrainer` to log to. Add the callback with `trainer.add_callback`.
        prompts: texts, or rows as in training. By default they are sampled from the base model.
        every_steps: how often to measure. The last step is measured too.
        prompt_options: the commands' prompt flags, such as `chat`, `system_prompt`, `examples` and `stop`.
    """

    def __init__(
        self,
        trainer: LHTSTrainer,
        prompts: Iterable[str | Row] | None = None,
        *,
        long_horizon_temperature: float = 0.8,
        every_steps: int = 50,
        num_prompts: int = 128,
        samples_per_prompt: int = 1,
        max_new_tokens: int = 16,
        **prompt_options: Any,
    ) -> None:
        self.temperature = one_temperature("long_horizon_temperature", long_horizon_temperature)
        counts = {
            "every_steps": every_steps,
            "samples_per_prompt": samples_per_prompt,
            "max_new_tokens": max_new_tokens,
        }
        for name, value in counts.items():
            check_whole(name, value, 1)
        if trainer.is_fsdp_enabled:
            raise ValueError("TemperedELBOCallback does not support FSDP. Run `lhts evaluate` on a checkpoint.")
        self.trainer = trainer
        self.every_steps = every_steps
        self.samples_per_prompt = samples_per_prompt
        model = trainer.model
        tokenizer = trainer.plan.tokenize.tokenizer
        prompter = Prompter(PromptOptions(**prompt_options))
        if prompter.options.shapes_prompts:
            if prompts is None:
                raise ValueError("The keywords that shape a prompt need `prompts`.")
            prompter, questions = read_questions(prompts, prompter.options, limit=num_prompts)
            prompts = [prompter.row(question) for question in questions]
        if prompts is None:
            ids = prompts_from_model(model, num_prompts, PROMPT_LENGTH, max_new_tokens, trainer.args.seed)
        else:
            if isinstance(prompts, list):
                prompts = [{"prompt": row} if isinstance(row, str) else row for row in prompts]
            ids = prompts_from_rows(model, tokenizer, as_dataset(prompts), num_prompts, PROMPT_LENGTH, max_new_tokens)
        if len(ids) < 2:
            raise ValueError("A standard error needs at least 2 prompts. Give more.")
        self.prompts = ids
        self.sampler = ElboSampler(model, tokenizer, max_new_tokens, stop=prompter.stop_strings())
        self.baseline: Samples | None = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step % self.every_steps and state.global_step < state.max_steps:
            return
        with self.trainer.accelerator.autocast():
            if self.baseline is None:
                myopic = SamplingParams(sampler="myopic", temperature=self.temperature)
                self.baseline = self.sampler.sample(self.prompts, myopic, self.samples_per_prompt)
            own = SamplingParams(long_horizon_temperature=self.temperature)
            samples = self.sampler.sample(self.prompts, own, self.samples_per_prompt)
        target = (self.temperature, self.sampler.length_cost(self.prompts, self.temperature))
        gain = mean(by_prompt(samples.elbo(*target) - self.baseline.elbo(*target), len(self.prompts)))
        if gain is not None:
            errors = {
                "elbo_gain_standard_error": gain["standard_error"],
                "elbo_gain_margin": gain["high"] - gain["value"],
            }
            should_log = control.should_log  # logging clears it, and the step's own log is still to come
            self.trainer.log({"elbo_gain": gain["value"], **errors})
            control.should_log = should_log
            sizes = {"num_prompts": len(self.prompts), "max_new_tokens": self.sampler.max_new_tokens}
            watched = {"long_horizon_temperature": self.temperature, "gain": gain, **sizes}
            config = self.sampler.backend.model.config
            config.card = {**(config.card or {}), "watched": watched}
