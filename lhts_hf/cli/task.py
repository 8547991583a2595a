"""`lhts evaluate task`."""

import sys
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

from ..files import Json
from ..options import option
from ..tasks.options import QuestionOptions, SamplerOptions
from .parsing import parse, print_help_if_asked, take
from .reporting import holding_output, progress_path, report
from .shared_options import DEFAULT_MODEL, LoadingOptions, ParticleOptions

_DESCRIPTION = (
    "Find out which sampler answers your own questions best, and at what cost. A stopped run resumes when it is run "
    "again. docs/tasks.md has the details."
)


@dataclass
class TaskOptions(ParticleOptions, LoadingOptions):
    model: str = option(DEFAULT_MODEL, "An LHTS checkpoint or a stock causal LM: a Hub id or a folder.")
    output: str = option("outputs/task.json", "The JSON file. The HTML report is written beside it.")
    overwrite: bool = option(False, "Replace those two files if they exist.")
    keep_progress: bool = option(
        False, "Keep the progress file, so that a run with more samplers or another marker reuses it."
    )


def _measure(options: TaskOptions, asking: QuestionOptions, sampling: SamplerOptions, output: Path) -> Json:
    from ..data.report import listing
    from ..tasks.task import Task

    task = Task.read(asking, options.dataset_split, options.dataset_config, options.streaming)
    task.split(sampling.num_picking)
    first = task.questions[0]
    columns = ", ".join(f"{role} from {name!r}" for role, name in first.columns.items())
    others = listing(name for name in first.record if name not in first.columns.values())
    found = f"{len(task.questions)} questions: {columns}. Other columns: {others}. Marker: {task.marker.name}."
    print(found, file=sys.stderr)

    import torch

    from ..evaluation.results import new_results
    from ..inference.journal import Journal, digest
    from ..lm.generate_options import warn_about_training
    from ..lm.load_base import checksums
    from ..tasks.running import Runner
    from ..tasks.samplers import TRAINED, list_settings
    from ..tasks.summary import summarise
    from ..tasks.verdict import verdict
    from .machine import load_for_inference

    model, tokenizer = load_for_inference(options.model, options.dtype)
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer. Save one into that folder with `save_pretrained`.")
    if tokenizer.chat_template and "messages" not in task.prompter.row(first):
        warnings.warn("This model has a chat template, and gets the questions without it. Try --chat.", stacklevel=1)
    settings = list_settings(sampling, model.config)
    warn_about_training(model.config, torch.tensor([s.temperature for s in settings if s.sampler in TRAINED]))
    particles = options.particle_options(model.config)
    runner = Runner(task, model, tokenizer, sampling, **particles)
    shared = {**particles, "dtype": str(model.dtype).removeprefix("torch."), "stop": list(runner.stop.strings)}
    identity = {
        "benchmark": "task",
        "prompts": digest(runner.prompts),
        "weights": checksums(model, with_adapter=True),
        **{name: getattr(sampling, name) for name in ("max_new_tokens", "batch_size", "seed")},
        **shared,
    }
    outcome = runner.run(settings, Journal(progress_path(output), identity))
    source = {name: getattr(options, name) for name in ("model", "dataset_split", "dataset_config")}
    recorded = {**source, **asdict(asking), **asdict(sampling), **shared, "device": model.device.type}
    results = {**new_results(recorded), **summarise(task, outcome)}
    return {**results, "verdict": verdict(results)}


def run(argv: list[str]) -> None:
    classes = [QuestionOptions, SamplerOptions, TaskOptions]
    print_help_if_asked(argv, "evaluate task", _DESCRIPTION, classes)
    given = parse(argv, "evaluate task", classes)
    options = take(given, TaskOptions)
    asking = take(given, QuestionOptions)
    asking.question_column = asking.question_column or options.text_column
    sampling = take(given, SamplerOptions)
    from ..evaluation.results import save_results

    output = Path(options.output)
    with holding_output(output, options.overwrite, inputs=[asking.dataset, asking.examples]):
        results = _measure(options, asking, sampling, output)
        save_results(results, output)
        if not options.keep_progress:
            progress_path(output).unlink()
        report(results, output, output)
