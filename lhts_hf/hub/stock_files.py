"""Saving a stock model and its tokenizer so that transformers 4, which llama.cpp's converter pins, reads them too."""

import json
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..lm.load_base import bars_if_slow
from ..lm.load_start_token import sample_chat
from ..lm.model_network import Network

_SAMPLE = " It's 12.5 km,\n\n  café 東京"


def _add_old_rope_keys(path: Path) -> None:
    """Repeat a config's RoPE settings under the keys of transformers 4, which would silently take its defaults."""
    config = json.loads(path.read_bytes())
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return
    is_neox = config["model_type"] == "gpt_neox"
    config["rotary_emb_base" if is_neox else "rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["rotary_pct" if is_neox else "partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def save_stock_model(network: Network, folder: Path) -> None:
    with bars_if_slow():
        network.save_pretrained(folder)
    _add_old_rope_keys(folder / "config.json")


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    return [tokenizer.encode(_SAMPLE), sample_chat(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id]


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, **settings: object) -> None:
    """Save it with `settings` added to its config, and check that it loads as it was.

    Save the model first, since its config has a say in which class loads the tokenizer.
    """
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    # transformers 5 neither writes this key nor acts on it, but a GGUF file gets it, and Ollama may assume true.
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    config = json.loads(path.read_bytes()) | {"add_bos_token": adds_bos} | settings
    # transformers 4 knows these two by other names.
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
