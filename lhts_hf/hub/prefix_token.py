"""A tokenizer that begins every text with the prefix token of a folded model."""

import copy
import json
from collections.abc import Sequence

from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerBase

PREFIX_TOKEN = "<|lhts_prefix|>"


def _template_with_prefix(template: str, prefix: str, start: str, bos: str | None) -> str:
    """The prefix takes the place of a leading start token, and otherwise goes in front, as in the LHTS model."""
    literal = json.dumps(start, ensure_ascii=False)
    return (
        f"{{% set bos_token = {json.dumps(bos or '', ensure_ascii=False)} %}}"
        f"{{% set lhts_text %}}{template.removesuffix(chr(10))}{{% endset %}}"  # Jinja drops one last line break
        f"{prefix}{{{{ lhts_text[{literal} | length:] if lhts_text.startswith({literal}) else lhts_text }}}}"
    )


def with_prefix_token(
    tokenizer: PreTrainedTokenizerBase,
    start_token_id: int,
    prefix_token_id: int,
    names: Sequence[str] = (PREFIX_TOKEN,),
) -> PreTrainedTokenizerBase:
    """A copy with the new tokens `names`. The last has `prefix_token_id`, and is the one that it inserts."""
    prefix = names[-1]
    first_id = prefix_token_id + 1 - len(names)
    if not tokenizer.is_fast or len(tokenizer) > first_id or prefix in tokenizer.get_vocab():
        raise ValueError(
            "Cannot give this tokenizer a prefix token: it must be backed by the tokenizers library, have no more "
            f"tokens than the model, and not hold {prefix} already. Use the base model's own tokenizer."
        )
    result = copy.deepcopy(tokenizer)
    start = tokenizer.convert_ids_to_tokens(start_token_id)
    unused = [f"<|lhts_unused_{index}|>" for index in range(len(tokenizer), first_id)]  # a padded vocabulary
    result.add_tokens([AddedToken(token, special=True, normalized=False) for token in (*unused, *names)])
    result.bos_token = prefix
    result.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{prefix} $A", pair=f"{prefix} $A $B", special_tokens=[(prefix, prefix_token_id)]
    )
    templates = tokenizer.chat_template
    tokens = (prefix, str(start or prefix), tokenizer.bos_token)
    if isinstance(templates, dict):
        result.chat_template = {name: _template_with_prefix(text, *tokens) for name, text in templates.items()}
    elif templates:
        result.chat_template = _template_with_prefix(templates, *tokens)
    return result
