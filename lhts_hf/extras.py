"""Importing a part of the package that needs an optional extra."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {
    **dict.fromkeys(("diffusers", "torchmetrics", "PIL"), "diffusion"),
    **dict.fromkeys(("lm_eval", "rouge_score"), "harness"),
    "math_verify": "math",
    "mauve": "mauve",
}


def import_extra(module: str) -> ModuleType:
    """Import one of our modules, and name the extra to install if a library is missing."""
    try:
        return import_module(f".{module}", __package__)
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(str(error.name).split(".")[0])) is None:
            raise
        remedy = f'In a clone of lhts_hf, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"{error.name} is missing. {remedy}", name=error.name) from error
