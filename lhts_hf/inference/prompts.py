"""Rows as token ids for a model in training, where a prompt that is too long is cut. `LLM.tokenize` never cuts one."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.tokenizing import Row, RowTokenizer, report_outcomes
from ..lm.model_prefix import check_context
from ..model import LHTSForCausalLM

_NO_LIMIT = 2**31


def row_tokenizer(model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase | None, **kwargs: Any) -> RowTokenizer:
    """A `RowTokenizer` for this model's start token, end tokens and vocabulary."""
    size = model.get_input_embeddings().weight.shape[0]
    config = model.config
    return RowTokenizer(
        tokenizer, config.start_token_id, model.end_token_ids, size, empty_prompt=config.empty_prompt, **kwargs
    )


def prompts_from_rows(
    model: LHTSForCausalLM,
    tokenizer: PreTrainedTokenizerBase | None,
    rows: Iterable[Row],
    count: int | None,
    length: int | None,
    new_tokens: int,
) -> list[list[int]]:
    """Up to `count` prompts. A row of plain text gives its first `length` tokens, or with None all of them."""
    limit = model.config.context_length
    check_context(1 + new_tokens, limit, "Lower `max_new_tokens`.")
    sizes = {"max_length": (limit or _NO_LIMIT) - new_tokens, "prompt_length": _NO_LIMIT if length is None else length}
    tokenize = row_tokenizer(model, tokenizer, **sizes)
    pieces = [piece for row in islice(rows, count) for piece in tokenize(row)]
    report_outcomes(Counter(piece["outcome"] for piece in pieces))
    return [piece["input_ids"] for piece in pieces]
