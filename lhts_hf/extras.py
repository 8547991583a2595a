"""Importing a part of the package that needs an optional extra."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {
    **dict.fromkeys(("diffusers", "torchmetrics", "PIL"), "diffusion"),
    **dict.fromkeys(("lm_eval", "rouge_score"), "harness"),
    **dict.fromkeys(("gguf", "llama_cpp"), "gguf"),
    **dict.fromkeys(("fastapi", "prometheus_client", "starlette", "pydantic", "pydantic_core", "uvicorn"), "serve"),
    "mauve": "mauve",
}


def import_extra(module: str, extra: str | None = None) -> ModuleType:
    """Import one of our modules, and name the extra to install if a library is missing.

    That is `extra` if the module has one of its own, which brings other extras' libraries with it.
    """
    try:
        return import_module(f".{module}", __package__)
    except ModuleNotFoundError as error:
        if (library := str(error.name).split(".")[0]) not in _EXTRAS:
            raise
        remedy = f'In a clone of lhts_hf, run: pip install ".[{extra or _EXTRAS[library]}]"'
        raise ModuleNotFoundError(f"{error.name} is missing. {remedy}", name=error.name) from error
