"""`lhts export`."""

from dataclasses import dataclass
from pathlib import Path

from ..options import checked_temperatures, option
from .parsing import parse_options


@dataclass
class ExportOptions:
    model: str | None = option(None, "An LHTS checkpoint: a folder or a Hub id.")
    output_dir: str | None = option(None, "A new or empty folder.")
    long_horizon_temperature: float | None = option(
        None, "Fold this one temperature into a stock model, which needs no custom code."
    )
    dtype: str | None = option(
        None, "The precision of a folded model. By default float32.", choices=("float32", "bfloat16", "float16")
    )
    target: str = option(
        "transformers", "The program that will load a folded model.", choices=("transformers", "llama.cpp")
    )


def run(argv: list[str]) -> None:
    options = parse_options(argv, "export", ExportOptions, "Write a checkpoint as a folder that needs no other.")
    if not options.model or not options.output_dir:
        raise ValueError("Give both --model and --output_dir.")
    if options.long_horizon_temperature is not None:
        checked_temperatures("long_horizon_temperature", options.long_horizon_temperature)
    elif options.dtype:
        raise ValueError("--dtype applies only to a folded model. Add --long_horizon_temperature, or remove it.")
    elif options.target != "transformers":
        raise ValueError(f"{options.target} runs a model at one fixed T. Add --long_horizon_temperature.")
    folder = Path(options.output_dir)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists. Give a new or empty folder as --output_dir.")
    from ..release.export import export

    export(options.model, folder, options.long_horizon_temperature, options.dtype, options.target)
    print(f"Exported to {folder}")
