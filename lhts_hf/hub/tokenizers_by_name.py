"""Finding a model's own tokenizer, and checking that a given one matches it."""

from typing import cast

from transformers import PreTrainedTokenizerBase as Tokenizer

from ..lm.load_base import access_options, find_tokenizer
from ..lm.load_checkpoints import LHTSPreTrainedModel


def own_tokenizer(model: LHTSPreTrainedModel) -> Tokenizer | None:
    """The tokenizer saved with the model's checkpoint, else its base model's, else None."""
    checkpoint = (model.origin.get("name"), model.origin.get("revision"))
    return find_tokenizer(
        checkpoint,
        (model.config.base_model_name_or_path, model.config.base_model_revision),
        **access_options(model.origin),
    )


def check_tokenizer(tokenizer: object, expected: Tokenizer | None) -> None:
    """Refuse a tokenizer that gives other meanings to the ids of `expected`. Added tokens are fine."""
    if tokenizer is None or expected is None:
        return
    given = cast(Tokenizer, tokenizer).get_vocab()
    for token, index in expected.get_vocab().items():
        if given.get(token) != index and token not in expected.added_tokens_encoder:
            raise ValueError(
                f"Mismatched tokenizer: {token!r} has id {index} in the tokenizer of {expected.name_or_path}, but "
                f"{given.get(token)} in the one given. Use the model's own tokenizer."
            )
