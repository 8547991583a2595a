"""`lhts train`."""

import shlex
from dataclasses import dataclass
from typing import Any

from ..options import check_whole, option
from ..training.options import LHTSOptions
from . import diffusion
from .parsing import TRAINER_FLAGS, parse, print_help_if_asked, read_resume_flag, take
from .shared_options import DEFAULT_MODEL, LoadingOptions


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
    from .machine import has_fast_bf16, training_defaults, training_device

    defaults = {**training_defaults(given), "output_dir": "outputs/lhts"}
    rows = (64 if has_fast_bf16(training_device(given)) else 32) if sampled else 8
    defaults |= {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    if given.get("estimator") != "paper" and given.get("length_policy") != "exact":
        defaults["neutral_repeats"] = 2
    if defaults["use_cpu"] and not sampled:
        defaults["max_length"] = min(256, context or 256)
    if evaluates:
        defaults |= {"eval_strategy": "steps", "eval_steps": given.get("save_steps", defaults["save_steps"])}
    return defaults


def _load_model(options: TrainOptions, asked_for: set[str], on_cpu: bool) -> tuple[Any, Any]:
    """The model and its peft config. A checkpoint goes on as it was made."""
    from peft import LoraConfig

    from ..model import is_checkpoint, load_model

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
    if argv[:1] == ["diffusion"]:
        return diffusion.train(argv[1:])
    text = "Finetune a causal LM with LHTS. For a DDPM, see `lhts train diffusion --help`."
    print_help_if_asked(argv, "train", text, [TrainOptions, LHTSOptions], TRAINER_FLAGS)
    from ..data.loading import load_rows
    from ..evaluation.callback import TemperedELBOCallback
    from ..training.arguments import LHTSTrainingArguments
    from ..training.data_setup import choose_source
    from ..training.trainer import LHTSTrainer
    from .machine import prepare_device, training_device

    given = parse(argv, "train", [TrainOptions, LHTSTrainingArguments])
    asked_for = set(given)
    options, settings = take(given, TrainOptions), take(dict(given), LHTSOptions)
    settings.check_lhts_options()
    read_resume_flag(given)
    if options.eval_split and not (options.eval_dataset or options.dataset):
        raise ValueError("--eval_split needs --eval_dataset or --dataset.")
    dataset = load_rows(options.dataset, **options.reader_options()) if options.dataset else None
    held_out = None
    if options.eval_dataset or options.eval_split:
        reader = {**options.reader_options(), "split": options.eval_split}
        held_out = load_rows(options.eval_dataset or options.dataset or [], **reader)

    sampled = choose_source(settings, dataset) != "corpus"
    model, peft_config = _load_model(options, asked_for, prepare_device(training_device(given)).type == "cpu")
    defaults = _machine_defaults(given, sampled, model.config.context_length, held_out is not None)
    args = LHTSTrainingArguments(**{**defaults, **given})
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
