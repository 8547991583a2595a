"""Choosing what a row begins and ends with, so that p is the model as it is normally prompted."""

import os
import warnings
from contextlib import suppress

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .configuration import LHTSConfig
from .load_base import Origin, access_options, find_tokenizer
from .model_network import Network

_ANY_REPLY = "Zqx"


def token_ids(value: int | list[int] | None, network: Network) -> list[int]:
    """The ids in a config's `value` that the network has."""
    ids = value if isinstance(value, list | tuple) else [value]
    size = network.get_input_embeddings().weight.shape[0]
    return [token for token in ids if token is not None and 0 <= token < size]


def choose_start_token(network: Network, asked_for: int | None) -> int:
    """`asked_for`, else BOS, else EOS."""
    sources = (network.config.get_text_config(), network.generation_config)
    given = [getattr(source, f"{kind}_token_id", None) for kind in ("bos", "eos") for source in sources]
    starts = [token for ids in (given if asked_for is None else [asked_for]) for token in token_ids(ids, network)]
    if not starts:
        raise ValueError(
            f"The temperature prefix needs a start token among the model's {len(network.get_input_embeddings().weight)}"
            " tokens, and BOS or EOS is the default. Pass a valid `start_token_id=`."
        )
    return starts[0]


def base_tokenizer(config: LHTSConfig, options: Origin) -> PreTrainedTokenizerBase | None:
    """The tokenizer stored with the base model, which was loaded with `options`."""
    name = config.base_model_name_or_path
    subfolder = "" if os.path.isdir(name or "") else options.get("subfolder", "")  # a folder's name includes it
    try:
        return find_tokenizer((name, config.base_model_revision), subfolder=subfolder, **access_options(options))
    except (ImportError, OSError, ValueError) as error:
        warnings.warn(
            f"The tokenizer of {name} does not load, so prompts get the start token whatever its chat template "
            f"begins with: {error}",
            stacklevel=3,
        )
        return None


def sample_chat(tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """A short question as the chat template prompts it. Empty if there is no template, or it cannot render that."""
    if tokenizer is not None and getattr(tokenizer, "chat_template", None):
        with suppress(TemplateError, TypeError, ValueError):
            chat = [{"role": "user", "content": "a"}]
            text = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
            return tokenizer.encode(text, add_special_tokens=False)
    return []


def follow_template(config: LHTSConfig, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """If the chat template leaves the start token out, as Qwen's does, add none. An empty prompt still needs one."""
    if config.start_token_id is not None and sample_chat(tokenizer)[:1] not in ([], config.start_tokens):
        config.empty_prompt_token_id = config.start_token_id
        config.start_token_id = None


def with_turn_ends(end_token_ids: list[int], tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> list[int]:
    """A config's end tokens, with the tokenizer's own, and the special token that its template ends a reply with."""
    ends = [*end_token_ids, tokenizer.eos_token_id]
    if getattr(tokenizer, "chat_template", None):
        with suppress(TemplateError, TypeError, ValueError):
            chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANY_REPLY}]
            _, found, ending = str(tokenizer.apply_chat_template(chat, tokenize=False)).rpartition(_ANY_REPLY)
            special = [(index, token) for index, token in tokenizer.added_tokens_decoder.items() if token.special]
            ends += [index for index, token in special if found and ending.lstrip().startswith(token.content)]
    return [token for token in dict.fromkeys(ends) if token is not None and token < vocabulary_size]
