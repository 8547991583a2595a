"""A tokenizer that begins every text with the prefix token of a folded model."""

import copy
import json
from typing import Any

from tokenizers import AddedToken, processors

PREFIX_TOKEN = "<|lhts_prefix|>"


def _template_with_prefix(template: str, start: str, bos: str | None) -> str:
    """The prefix takes the place of a leading start token, and otherwise goes in front, as in the LHTS model."""
    literal = json.dumps(start, ensure_ascii=False)
    return (
        f"{{% set bos_token = {json.dumps(bos or '', ensure_ascii=False)} %}}"
        f"{{% set lhts_text %}}{template.removesuffix(chr(10))}{{% endset %}}"  # Jinja drops one last line break
        f"{PREFIX_TOKEN}{{{{ lhts_text[{literal} | length:] if lhts_text.startswith({literal}) else lhts_text }}}}"
    )


def with_prefix_token(tokenizer: Any, start_token_id: int, prefix_token_id: int) -> Any:
    if not tokenizer.is_fast or len(tokenizer) > prefix_token_id or PREFIX_TOKEN in tokenizer.get_vocab():
        raise ValueError(
            "Cannot give this tokenizer a prefix token: it must be backed by the tokenizers library, have no more "
            f"tokens than the model, and not hold {PREFIX_TOKEN} already. Export without a temperature."
        )
    result, start = copy.deepcopy(tokenizer), tokenizer.convert_ids_to_tokens(start_token_id)
    unused = [f"<|lhts_unused_{index}|>" for index in range(len(tokenizer), prefix_token_id)]  # a padded vocabulary
    result.add_tokens([AddedToken(token, special=True, normalized=False) for token in (*unused, PREFIX_TOKEN)])
    result.bos_token = PREFIX_TOKEN
    result.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{PREFIX_TOKEN} $A", pair=f"{PREFIX_TOKEN} $A $B", special_tokens=[(PREFIX_TOKEN, prefix_token_id)]
    )
    templates, tokens = tokenizer.chat_template, (start or PREFIX_TOKEN, tokenizer.bos_token)
    if isinstance(templates, dict):
        result.chat_template = {name: _template_with_prefix(text, *tokens) for name, text in templates.items()}
    elif templates:
        result.chat_template = _template_with_prefix(templates, *tokens)
    return result
