"""What `lhts train` measures as it goes, and what it says at its end."""

import shlex
from dataclasses import fields
from itertools import islice
from typing import TYPE_CHECKING

from ..data.options import PromptOptions
from ..data.preparing import Prepared
from ..evaluation.callback import PROMPT_LENGTH, TemperedELBOCallback
from ..evaluation.progress import verdict
from ..files import Json
from ..inference.llm import LLM
from ..tasks.after_training import accuracy_verdict
from ..tasks.reproducing import as_flags
from ..tasks.task import Task
from ..training.pool_rows import pool_settings
from ..training.trainer import LHTSTrainer

if TYPE_CHECKING:
    from .train import TrainOptions

_MEASUREMENTS = 3


def watch(trainer: LHTSTrainer, prompts: Prepared | None, every_steps: int | None) -> None:
    """Measure the gain as the run goes, at the trained T with the most to gain, in a tenth or so of its time."""
    args = trainer.args
    step_rows = args.train_batch_size * args.gradient_accumulation_steps
    has_length = hasattr(trainer.train_dataset, "__len__")
    rows = len(trainer.train_dataset) * args.num_train_epochs / args.world_size if has_length else 0
    steps = args.max_steps if args.max_steps > 0 else max(1, round(rows / step_rows))
    outputs = min(max(16, steps * step_rows * args.samples_per_prompt // 16), 512)
    room = (trainer.model.config.context_length or 1024) - 1 - PROMPT_LENGTH
    if prompts is not None and pool_settings(prompts) is not None:
        prompts = trainer.plan.tokenized(prompts).select_columns(["input_ids", "labels"])
    is_single = prompts is not None and len(list(islice(prompts, 2))) < 2  # one prompt gives no interval
    if every_steps == 0 or (every_steps is None and (trainer.is_fsdp_enabled or room < 1)):
        return
    callback = TemperedELBOCallback(
        trainer,
        None if is_single else prompts,
        long_horizon_temperature=trainer.schedule.strongest,
        every_steps=every_steps or -(-steps // _MEASUREMENTS),
        num_prompts=outputs,
        max_new_tokens=min(trainer.plan.max_new_tokens or 16, 32, room),
        stop=args.stop_strings,
    )
    callback.samples_per_prompt = min(8, outputs // len(callback.prompts))
    trainer.add_callback(callback)


def conclude(trainer: LHTSTrainer, options: "TrainOptions", task: Task | None) -> None:
    """Say whether the saved model beat myopic temperature, what to run next, and with a `task` if accuracy rose."""
    plan = trainer.plan
    folder = str(trainer.args.output_dir)
    measured_on = "training prompts" if options.dataset and not options.held_out else "held-out prompts"
    print(f"Saved to {folder}. {verdict((plan.model.config.card or {}).get('watched'), measured_on)}")

    temperature = plan.schedule.strongest
    model = f"--model {shlex.quote(folder)} --long_horizon_temperature {temperature:g}"
    prompt = "--chat --prompt 'Name a colour.'" if plan.is_chat else "--prompt The"
    print(f"Next, read its samples:\n  lhts generate {model} --compare_myopic {prompt}")
    data: Json = {}
    if options.dataset or options.held_out:
        data = {"dataset": (options.held_out or ["HELD_OUT_PROMPTS"])[0], "dataset_split": options.eval_split}
        data |= {field.name: getattr(options, field.name) for field in fields(PromptOptions)}
        data["chat"] = options.chat or (plan.given_pools is not None and plan.is_chat)
    evaluate = " ".join(["lhts evaluate", model, *as_flags(data)])
    print(f"Then compare it with the best myopic temperature, with repetition and length:\n  {evaluate}")
    if task is not None:
        print(f"Asking the {len(task.questions)} held-out questions.", flush=True)
        llm = LLM(folder if trainer.is_fsdp_enabled else plan.model.eval(), tokenizer=plan.tokenizer)
        print(accuracy_verdict(llm, task, temperature, trainer.args.max_new_tokens))
