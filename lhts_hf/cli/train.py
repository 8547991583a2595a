"""`lhts train`."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

from ..training.options import LHTSOptions, check_whole, option
from .parsing import parse, print_help_if_asked, take
from .shared_options import DEFAULT_MODEL, LoadingOptions

_EPILOG = (
    "Every flag of transformers' TrainingArguments works too, such as --output_dir, --max_steps, --learning_rate, "
    "--per_device_train_batch_size and --resume_from_checkpoint; --help_all lists them. For several processes: "
    "accelerate launch -m lhts_hf train ..."
)


@dataclass
class TrainOptions(LoadingOptions):
    model: str = option(DEFAULT_MODEL, "A Hub id or folder: a stock causal LM, or an LHTS checkpoint to train further.")
    dataset: list[str] | None = option(None, "Files, a folder or a Hub data set. With none, the base model is sampled.")
    eval_dataset: list[str] | None = option(None, "Data for eval_loss.")
    eval_split: str | None = option(None, "The split of --eval_dataset, or else of --dataset, for eval_loss.")
    lora_rank: int = option(8, "0 trains all weights.")
    myopic_skip: bool = option(True, "Divide the logits by T. false is the paper's model.")
    start_token_id: int | None = option(None, "The token whose slot the prefix takes. By default BOS, else EOS.")
    ref_model: str | None = option(None, "The reference p, if it is not --model. Needs --lora_rank 0.")
    elbo_steps: int = option(0, "Log the tempered ELBO gain every so many steps.")

    def __post_init__(self) -> None:
        check_whole("lora_rank", self.lora_rank, 0)
        check_whole("elbo_steps", self.elbo_steps, 0)


def _machine_defaults(given: dict[str, Any], sampled: bool, context: int | None, evaluates: bool) -> dict[str, Any]:
    """Settings for a run of minutes on a CPU, or a full one on a GPU."""
    from .machine import best_device, has_fast_bf16

    device = best_device()
    on_cpu = given.get("use_cpu") or device.type == "cpu"
    fast = has_fast_bf16(type(device)("cpu") if on_cpu else device)
    rows = (64 if fast else 32) if sampled else 8
    defaults = {
        "output_dir": "outputs/lhts",
        "use_cpu": bool(on_cpu),
        "bf16": fast and not given.get("fp16") and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no",
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "warmup_steps": 0.03,
        "logging_steps": 10,
        "save_steps": 25 if on_cpu else 250,
        "save_total_limit": 2,
    }
    if given.get("estimator") != "paper" and given.get("length_policy") != "exact":
        defaults["neutral_repeats"] = 2
    if "num_train_epochs" not in given:
        defaults["max_steps"] = 100 if on_cpu else 1000
    if on_cpu and not sampled:
        defaults["max_length"] = min(256, context or 256)
    if evaluates:
        defaults |= {"eval_strategy": "steps", "eval_steps": given.get("save_steps", defaults["save_steps"])}
    return defaults


def _load_model(options: TrainOptions, asked_for: set[str], on_cpu: bool) -> tuple[Any, Any]:
    """The model and its peft config. A checkpoint goes on as it was made."""
    from peft import LoraConfig

    from ..lm.loading import is_checkpoint, load_model

    dtype = options.dtype or ("float32" if on_cpu or not options.lora_rank else "auto")
    wrapping = {"myopic_skip": options.myopic_skip, "start_token_id": options.start_token_id}
    model = load_model(options.model, dtype=dtype, **({} if is_checkpoint(options.model) else wrapping))
    config = model.config
    started = config.adapter is not None or config.base_finetuned
    fixed = {"myopic_skip": config.myopic_skip, "start_token_id": config.start_token_id}
    if started:
        fixed["lora_rank"] = config.adapter["r"] if config.adapter else 0
    for name in asked_for & set(fixed):
        if getattr(options, name) != fixed[name]:
            raise ValueError(f"{options.model} was made with --{name} {fixed[name]}. Remove that flag.")
    if started or not options.lora_rank:
        return model, None
    # The update is scaled by 1 - T, about a quarter, so alpha is four times the usual.
    return model, LoraConfig(r=options.lora_rank, lora_alpha=4 * options.lora_rank, target_modules="all-linear")


def run(argv: list[str]) -> None:
    print_help_if_asked(argv, "train", "Finetune a causal LM with LHTS.", [TrainOptions, LHTSOptions], _EPILOG)
    from ..data.loading import load_rows
    from ..evaluation.callback import TemperedELBOCallback
    from ..training.arguments import LHTSTrainingArguments
    from ..training.data_setup import choose_source
    from ..training.trainer import LHTSTrainer
    from .machine import best_device, reuse_freed_memory

    given = parse(argv, "train", [TrainOptions, LHTSTrainingArguments])
    asked_for = set(given)
    options, settings = take(given, TrainOptions), take(dict(given), LHTSOptions)
    settings.check_lhts_options()
    resume = given.get("resume_from_checkpoint") or ""
    given["resume_from_checkpoint"] = {"true": True, "yes": True, "false": None, "no": None, "": None}.get(
        resume.lower(), resume
    )
    if options.eval_split and not (options.eval_dataset or options.dataset):
        raise ValueError("--eval_split needs --eval_dataset or --dataset.")
    dataset = load_rows(options.dataset, **options.reader_options()) if options.dataset else None
    held_out = None
    if options.eval_dataset or options.eval_split:
        reader = {**options.reader_options(), "split": options.eval_split}
        held_out = load_rows(options.eval_dataset or options.dataset or [], **reader)

    sampled = choose_source(settings, dataset) != "corpus"
    model, peft_config = _load_model(options, asked_for, given.get("use_cpu") or best_device().type == "cpu")
    defaults = _machine_defaults(given, sampled, model.config.context_length, held_out is not None)
    args = LHTSTrainingArguments(**{**defaults, **given})
    if args.use_cpu:
        reuse_freed_memory()
    trainer = LHTSTrainer(model, args, None, dataset, held_out, ref_model=options.ref_model, peft_config=peft_config)
    if options.elbo_steps:
        schedule = trainer._batches.schedule
        watched = min(max(0.8, schedule.low), schedule.high)
        trainer.add_callback(
            TemperedELBOCallback(trainer, long_horizon_temperature=watched, every_steps=options.elbo_steps)
        )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        low, folder = model.config.trained_temperatures[0], shlex.quote(str(args.output_dir))
        print(f"Saved. Try: lhts generate --model {folder} --long_horizon_temperature {low:g} --prompt 'The'")
