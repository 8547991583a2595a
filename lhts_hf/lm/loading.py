"""Finding a model by name, whether or not it is an LHTS checkpoint."""

import os
from typing import Any

from transformers import PreTrainedConfig

from .configuration import LHTSConfig
from .modeling import LHTSForCausalLM


def is_checkpoint(name: str | os.PathLike[str]) -> bool:
    return PreTrainedConfig.get_config_dict(name)[0].get("model_type") == LHTSConfig.model_type


def load_model(name: str | os.PathLike[str], **kwargs: Any) -> LHTSForCausalLM:
    """A checkpoint as it was saved, or a stock model wrapped and untrained."""
    if is_checkpoint(name):
        return LHTSForCausalLM.from_pretrained(name, **kwargs)
    return LHTSForCausalLM.from_base(name, **kwargs)
