"""`lhts train diffusion`, `lhts evaluate elbo` and `lhts evaluate images`."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..diffusion.options import DEFAULT_MODEL, DiffusionOptions, ElboOptions, ImageDataOptions, SampleOptions
from ..extras import import_extra
from ..options import option
from .parsing import TRAINER_FLAGS, parse, print_help_if_asked, read_resume_flag, take
from .reporting import claim_output, report

MEASURES: dict[str, tuple[Any, str]] = {
    "elbo": (ElboOptions, "measure_elbo"),
    "images": (SampleOptions, "measure_samples"),
}


@dataclass
class TrainOptions(ImageDataOptions):
    model: str = option(DEFAULT_MODEL, "A DDPM pipeline: a Hub id or a folder.")


def train(argv: list[str]) -> None:
    text = "Finetune a diffusion model with LHTS."
    print_help_if_asked(argv, "train diffusion", text, [TrainOptions, DiffusionOptions], TRAINER_FLAGS)
    trainer_class = import_extra("diffusion.trainer").LHTSDiffusionTrainer
    from ..diffusion.arguments import LHTSDiffusionTrainingArguments
    from ..diffusion.evaluation import images_for
    from ..diffusion.pipelines import as_pipeline
    from .machine import training_defaults

    given = parse(argv, "train diffusion", [TrainOptions, LHTSDiffusionTrainingArguments])
    options = take(given, TrainOptions)
    read_resume_flag(given)
    defaults = {**training_defaults(given), "output_dir": "outputs/lhts-diffusion", "learning_rate": 2e-5}
    defaults["per_device_train_batch_size"] = 16 if defaults["use_cpu"] else 128
    args = LHTSDiffusionTrainingArguments(**{**defaults, **given})
    pipeline = as_pipeline(options.model)
    with args.main_process_first():
        images = images_for(pipeline, options)
    trainer = trainer_class(pipeline, args, images)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        flags = shlex.join(["--model", str(args.output_dir), "--dataset", str(options.dataset)])
        print(f"Saved. Try: lhts evaluate images {flags} --num_inference_steps 50")


def evaluate(name: str, argv: list[str]) -> None:
    kind, function = MEASURES[name]
    print_help_if_asked(argv, f"evaluate {name}", kind.__doc__, [kind])
    options = take(parse(argv, f"evaluate {name}", [kind]), kind)
    output = Path(options.output or f"outputs/{name}.json")
    claim_output(output, options.overwrite)
    measure = getattr(import_extra("diffusion.evaluation"), function)
    from ..evaluation.results import new_results, save_results
    from .machine import best_device, reuse_freed_memory

    reuse_freed_memory()
    settings = {key: value for key, value in asdict(options).items() if key not in ("output", "overwrite")}
    results = {**new_results(settings), "benchmark": name, **measure(options, best_device(), output)}
    save_results(results, output)
    for index in range(len(next(iter(results["figures"].values()))) if name == "images" else 0):
        output.with_suffix(f".{index}.progress.jsonl").unlink()
    report(results, output, output)
