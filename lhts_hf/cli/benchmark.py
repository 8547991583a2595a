"""`lhts evaluate analogy`, and the other benchmarks."""

import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..extras import import_extra
from ..paper.benchmarks.options import AnalogyOptions, BenchmarkOptions, HelmOptions, MauveOptions
from .parsing import parse_options
from .reporting import holding_output, progress_path, recorded_settings, report

if TYPE_CHECKING:
    from ..paper.benchmarks.system import System

# The options and the module, which has `load_items`, `measure` and `summarise`.
BENCHMARKS: dict[str, tuple[type[BenchmarkOptions], str]] = {
    "analogy": (AnalogyOptions, "analogy"),
    "mauve": (MauveOptions, "mauve_score"),
    **dict.fromkeys(("xsum", "boolq", "natural_questions"), (HelmOptions, "helm")),
}


def _load_system(options: BenchmarkOptions) -> "System":
    from ..lm.generate_options import warn_about_training
    from ..paper.benchmarks.system import System
    from .machine import load_for_inference

    model, tokenizer = load_for_inference(options.model, None)
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer. Save one into that folder with `save_pretrained`.")
    temperature = model.resolve_temperatures(options.long_horizon_temperature, 1)
    options.long_horizon_temperature = round(float(temperature), 6)
    if not options.num_particles:
        warn_about_training(model.config, temperature)
    elif model.generation_config.suppress_tokens:
        raise ValueError(f"{options.model} has `suppress_tokens`, which particles would emit. Remove --num_particles.")
    model.reference()
    return System(model, tokenizer, options.long_horizon_temperature, options.num_particles)


def run(name: str, argv: list[str]) -> None:
    kind, module = BENCHMARKS[name]
    options = parse_options(argv, f"evaluate {name}", kind)
    options.benchmark = name
    output = Path(options.output or f"outputs/{name}.json")
    with holding_output(output, options.overwrite):
        _measure(name, module, options, output)


def _measure(name: str, module: str, options: BenchmarkOptions, output: Path) -> None:
    import torch

    from ..evaluation.results import new_results, save_results
    from ..inference.journal import Journal, digest
    from ..lm.load_base import checksums

    benchmark = import_extra(f"paper.benchmarks.{module}")
    items = benchmark.load_items(options)
    system = _load_system(options)
    settings = recorded_settings(options)
    contents = {
        "items": digest(items),
        "weights": checksums(system.model, with_adapter=True),
    }
    journal = Journal(progress_path(output), {"benchmark": name, **settings, **contents})
    with torch.autocast(system.model.device.type, torch.bfloat16, enabled=options.bf16):
        records = journal.map(partial(benchmark.measure, system, options), items, options.batch_size, options.seed)
    results = {**new_results(settings), "benchmark": name, **benchmark.summarise(records, options), "items": records}
    save_results(results, output)
    journal.path.unlink()
    if system.shortened:
        warnings.warn(f"{system.shortened} prompts lost their beginning to fit the model's context.", stacklevel=1)
    report(results, output, output)
