"""`lhts train`."""

import shlex
from dataclasses import dataclass, fields
from itertools import islice
from typing import TYPE_CHECKING

from ..data.options import PromptOptions
from ..options import check_whole, option
from ..training.options import LHTSOptions
from . import diffusion
from .parsing import TRAINER_FLAGS, Flags, parse, print_help_if_asked, read_resume_flag, take
from .shared_options import DEFAULT_MODEL, LoadingOptions

if TYPE_CHECKING:
    from peft import LoraConfig

    from ..data.preparing import Prepared
    from ..data.prompting import Prompter
    from ..model import LHTSForCausalLM
    from ..training.trainer import LHTSTrainer

_OUTPUT_DIR = "outputs/lhts"
_MEASUREMENTS = 3


@dataclass
class TrainOptions(PromptOptions, LoadingOptions):
    model: str = option(DEFAULT_MODEL, "A Hub id or folder: a stock causal LM, or an LHTS checkpoint to train further.")
    dataset: list[str] | None = option(None, "Prompts, pools or text, in files or on the Hub. With none, no prompts.")
    eval_dataset: list[str] | None = option(None, "Held-out data, for eval_loss, the gain, and with answers accuracy.")
    eval_split: str | None = option(None, "The split of --eval_dataset, or else of --dataset, for eval_loss.")
    lora_rank: int = option(8, "0 trains all weights.")
    lora_target_modules: list[str] | None = option(
        None, "The layers that get LoRA, such as q_proj v_proj. By default every linear layer that can."
    )
    myopic_skip: bool = option(True, "Divide the logits by T. false is the paper's model.")
    start_token_id: int | None = option(
        None, "The token whose slot the prefix takes. By default BOS, else EOS, unless the chat template has none."
    )
    ref_model: str | None = option(None, "The reference p, if it is not --model. Needs --lora_rank 0.")
    elbo_steps: int | None = option(
        None, "Measure the gain over myopic temperature every so many steps. By default three times; 0 for never."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shapes_prompts and not (self.dataset or self.eval_dataset):
            raise ValueError("--chat needs --dataset, and so do the other flags that shape a prompt.")
        if self.eval_split and not (self.eval_dataset or self.dataset):
            raise ValueError("--eval_split needs --eval_dataset or --dataset.")
        check_whole("lora_rank", self.lora_rank, 0)
        if self.lora_target_modules and not self.lora_rank:
            raise ValueError("--lora_target_modules needs LoRA, and --lora_rank 0 trains all weights. Remove one.")
        check_whole("elbo_steps", self.elbo_steps, 0)

    @property
    def held_out(self) -> list[str] | None:
        """The source of the held-out data, if there is any."""
        return self.eval_dataset or (self.dataset if self.eval_split else None)


def _read_data(options: TrainOptions) -> "tuple[Prepared | None, Prepared | None, Prompter]":
    """The rows to train on, the held-out rows, and what made the prompts of both."""
    from ..data.loading import load_rows
    from ..data.prompting import Prompter
    from ..data.question_files import read_prompter
    from ..training.pool_rows import load_pools

    reading = options.reader_options()
    held_out_reading = {**reading, "split": options.eval_split}
    dataset = load_pools(options.dataset, **reading) if options.dataset else None
    held_out = load_pools(options.held_out, **held_out_reading) if options.held_out else None
    prompter = Prompter(options)
    if options.dataset and dataset is None:
        prompter = read_prompter(options.dataset[0], options, **reading)
        dataset = load_rows(options.dataset, prompter=prompter, **reading)
    elif options.held_out and held_out is None:
        prompter = read_prompter(options.held_out[0], options, **held_out_reading)
    if options.held_out and held_out is None:
        held_out = load_rows(options.held_out, prompter=prompter, **held_out_reading)
    return dataset, held_out, prompter


def _machine_defaults(given: Flags, sampled: bool, context: int | None, evaluates: bool) -> Flags:
    from .machine import training_defaults

    defaults = {**training_defaults(given), "output_dir": _OUTPUT_DIR}
    if defaults["use_cpu"] and not sampled:
        defaults["max_length"] = min(256, context or 256)
    if evaluates:
        defaults |= {"eval_strategy": "steps", "eval_steps": given.get("save_steps", defaults["save_steps"])}
    return defaults


def _load_model(
    options: TrainOptions, asked_for: set[str], on_cpu: bool
) -> "tuple[LHTSForCausalLM, LoraConfig | None]":
    """The model and its peft config. A checkpoint goes on as it was made."""
    from peft import LoraConfig

    from ..model import is_checkpoint, load_model

    dtype = options.dtype or ("float32" if on_cpu or not options.lora_rank else "auto")
    wrapping = {"myopic_skip": options.myopic_skip, "start_token_id": options.start_token_id}
    model = load_model(options.model, dtype=dtype, **({} if is_checkpoint(options.model) else wrapping))
    config = model.config
    started = config.kind != "untrained"
    fixed: Flags = {"myopic_skip": config.myopic_skip, "start_token_id": config.start_token_id}
    if started:
        fixed["lora_rank"] = config.adapter["r"] if config.adapter else 0
        fixed["lora_target_modules"] = config.adapter and config.adapter["target_modules"]
    targets = sorted(set(options.lora_target_modules or ["all-linear"]))
    given = {**vars(options), "lora_target_modules": "all-linear" if targets == ["all-linear"] else targets}
    for name in asked_for & set(fixed):
        if given[name] != fixed[name]:
            raise ValueError(f"{options.model} was made with --{name} {fixed[name]}. Remove that flag.")
    if started or not options.lora_rank:
        return model, None
    # The update is scaled by 1 - T, about a quarter, so alpha is four times the usual.
    return model, LoraConfig(
        r=options.lora_rank, lora_alpha=4 * options.lora_rank, target_modules=given["lora_target_modules"]
    )


def _watch(trainer: "LHTSTrainer", prompts: "Prepared | None", every_steps: int | None) -> None:
    """Measure the gain as the run goes, at the trained T with the most to gain, in a tenth or so of its time."""
    from ..evaluation.callback import PROMPT_LENGTH, TemperedELBOCallback
    from ..training.pool_rows import pool_settings

    args = trainer.args
    step_rows = args.train_batch_size * args.gradient_accumulation_steps
    has_length = hasattr(trainer.train_dataset, "__len__")
    rows = len(trainer.train_dataset) * args.num_train_epochs / args.world_size if has_length else 0
    steps = args.max_steps if args.max_steps > 0 else max(1, round(rows / step_rows))
    outputs = min(max(16, steps * step_rows // 16), 512)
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


def _prompt_flags(options: TrainOptions, is_chat: bool) -> list[str]:
    """The flags that give another command this run's prompts."""
    flags = ["--chat"] if is_chat else []
    for field in fields(PromptOptions):
        value = getattr(options, field.name)
        if field.name != "chat" and value is not None:
            flags += [f"--{field.name}={part}" for part in (value if isinstance(value, list) else [value])]
    return flags


def _conclude(trainer: "LHTSTrainer", options: TrainOptions, measured_on: str) -> None:
    from ..evaluation.progress import verdict

    card = trainer.model.config.card or {}
    model = ["--model", str(trainer.args.output_dir)]
    temperature = f"{trainer.schedule.low:g}"
    prompt = ["--chat", "--prompt", "Name a colour."] if card.get("chat") else ["--prompt", "The"]
    held_out = ["--dataset", (options.eval_dataset or ["HELD_OUT_PROMPTS"])[0]] if options.dataset else []
    if held_out:
        held_out += _prompt_flags(
            options, is_chat=options.chat or (trainer.plan.given_pools is not None and trainer.plan.is_chat)
        )
    generate = ["lhts", "generate", *model, "--long_horizon_temperature", temperature, "--compare_myopic", *prompt]
    evaluate = ["lhts", "evaluate", *model, "--long_horizon_temperature", temperature, *held_out]
    print(f"Saved to {trainer.args.output_dir}. {verdict(card.get('watched'), measured_on)}")
    print(f"Next, read its samples:\n  {shlex.join(generate)}")
    print(f"Then compare it with the best myopic temperature, with repetition and length:\n  {shlex.join(evaluate)}")


def run(argv: list[str]) -> None:
    if argv[:1] == ["diffusion"]:
        return diffusion.train(argv[1:])
    text = "Finetune a causal LM with LHTS. For a DDPM, see `lhts train diffusion --help`."
    print_help_if_asked(argv, "train", text, [TrainOptions, LHTSOptions], TRAINER_FLAGS)
    from transformers import PrinterCallback, ProgressCallback

    from ..evaluation.progress import PlainProgress
    from ..training.arguments import LHTSTrainingArguments
    from ..training.choosing import choose_source
    from ..training.trainer import LHTSTrainer
    from .machine import prepare_device, training_device

    given = parse(argv, "train", [TrainOptions, LHTSTrainingArguments])
    asked_for = set(given)
    options = take(given, TrainOptions)
    options.stop = options.stop or given.pop("stop_strings", None)
    settings = take(dict(given), LHTSOptions)
    settings.check_lhts_options()
    read_resume_flag(given)
    dataset, held_out, prompter = _read_data(options)

    sampled = choose_source(settings, dataset).source.samples
    model, peft_config = _load_model(options, asked_for, prepare_device(training_device(given)).type == "cpu")
    defaults = _machine_defaults(given, sampled, model.config.context_length, held_out is not None)
    if sampled or (options.stop and held_out is None):
        defaults["stop_strings"] = prompter.stop_strings() or None
    args = LHTSTrainingArguments(**{**defaults, **given})
    trainer = LHTSTrainer(model, args, None, dataset, held_out, ref_model=options.ref_model, peft_config=peft_config)
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(PlainProgress())
    _watch(trainer, dataset if held_out is None else held_out, options.elbo_steps)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        _conclude(
            trainer, options, "training prompts" if dataset is not None and held_out is None else "held-out prompts"
        )
