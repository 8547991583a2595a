"""`lhts train`."""

from dataclasses import dataclass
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

_OUTPUT_DIR = "outputs/lhts"
_WHOLE_RUN = 1 - 1e-9  # `Trainer` reads a number of steps below 1 as a share of all steps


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
        # Where replies are sampled, one evaluation costs as much as many steps, so there is one, at the end.
        is_once = sampled and not given.get("load_best_model_at_end")
        every = _WHOLE_RUN if is_once else given.get("save_steps", defaults["save_steps"])
        defaults |= {"eval_strategy": "steps", "eval_steps": every}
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


def run(argv: list[str]) -> None:
    if argv[:1] == ["diffusion"]:
        return diffusion.train(argv[1:])
    text = "Finetune a causal LM with LHTS. For a DDPM, see `lhts train diffusion --help`."
    print_help_if_asked(argv, "train", text, [TrainOptions, LHTSOptions], TRAINER_FLAGS)
    from transformers import PrinterCallback, ProgressCallback

    from ..evaluation.progress import PlainProgress
    from ..tasks.after_training import held_out_task
    from ..training.arguments import LHTSTrainingArguments
    from ..training.choosing import choose_source
    from ..training.pool_rows import pool_settings
    from ..training.trainer import LHTSTrainer
    from .machine import prepare_device, training_device
    from .train_report import conclude, watch

    given = parse(argv, "train", [TrainOptions, LHTSTrainingArguments])
    asked_for = set(given)
    options = take(given, TrainOptions)
    options.stop = options.stop or given.pop("stop_strings", None)
    settings = take(dict(given), LHTSOptions)
    settings.check_lhts_options()
    read_resume_flag(given)
    dataset, held_out, prompter = _read_data(options)
    task = None
    if options.held_out and pool_settings(held_out) is None:
        task = held_out_task(options.held_out, prompter, {**options.reader_options(), "split": options.eval_split})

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
    watch(trainer, dataset if held_out is None else held_out, options.elbo_steps)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        conclude(trainer, options, task)
