"""Saving an export's tokenizer so that other programs, and older versions of transformers, read it alike."""

import json
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..lm.load_start_token import sample_chat

_SAMPLE = " It's 12.5 km,\n\n  café 東京"


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    return [tokenizer.encode(_SAMPLE), sample_chat(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id]


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, **settings: object) -> None:
    """Save it with `settings` added to its config, and check that it loads as it was.

    Save the model first, since its config has a say in which class loads the tokenizer.
    """
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes()) | settings
    # transformers 4, which llama.cpp's converter has pinned, knows these two by other names.
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if _behaviour(loaded) != _behaviour(tokenizer):
        raise ValueError(
            f"Nothing was exported: transformers loads the saved tokenizer as a {type(loaded).__name__} that gives "
            "prompts other tokens. Try --target adapter, or export without a temperature."
        )
