"""Structured output: grammars in llguidance's Lark syntax, and the step that forbids the tokens that break one."""

import json
import re
import threading
import warnings
from collections.abc import Sequence
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..backends.base import Backend
from ..model.placement import to_device
from ..sampling.pools import ROOT, Link, Pool
from .calls import WORD
from .escapes import EscapingMatcher, Spellings
from .replies import Prompt
from .schemas import MAX_GRAMMAR_CHARACTERS, enforceable, json_expression, remark_on
from .text import Detokenizer

_KEPT_GRAMMARS = 16
_SPACE_IN_MARK = r"/[ \n\t]{1,8}/?"
_ANY_WORD = r"/[A-Za-z0-9_.\-]{1,64}/"
SPACE = r"/[ \n]{1,2}/?"  # around a value. Some tokenizers begin every reply with a space.
# With forcing, a fixed text could be spelled only in its usual tokens, and the target would lose the other spellings.
_HEADING = '%llguidance {"no_forcing": true}\nANY_TEXT: /(?s:.*)/'


def literal(text: str) -> str:
    """Return the part of a rule that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False)


def json_answer(schema: str, is_strict: bool = False) -> tuple[str, str | None]:
    """Return the rule `answer` for content that fits a JSON schema, and a warning about what it does not enforce."""
    own, left_out = enforceable(json.loads(schema))
    rules = f"answer: content_opens json content_closes\njson: {json_expression(own)}"
    return rules, remark_on(left_out, is_strict)


def json_reply(schema: str) -> str:
    """Return the rule `reply` for `SamplingParams.json_schema`, and warn of what it does not enforce."""
    rules, remark = json_answer(schema)
    if remark:
        warnings.warn(remark, stacklevel=1)
    return f"reply: answer\n{rules}"


class _DecodedTokens:
    """Describes to llguidance a tokenizer whose files it cannot read, by the text that each token adds to a letter."""

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_token_id: int) -> None:
        detokenizer = Detokenizer(tokenizer)
        lead = tokenizer.encode("a", add_special_tokens=False)
        known = len(detokenizer.decode(lead))
        texts = (detokenizer.decode([*lead, token])[known:] for token in range(len(tokenizer)))
        self.tokens = [text.encode() if "\ufffd" not in text else b"" for text in texts]
        self.special_token_ids = list(detokenizer.special)
        self.eos_token_id = end_token_id
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class Vocabulary:
    """The bytes of a model's tokens, and the grammars that have been compiled for them. Get it from `vocabulary_of`."""

    def __init__(self, backend: Backend) -> None:
        self._tokenizer = backend.tokenizer
        self._detokenizer = Detokenizer(backend.tokenizer)
        self.end_token_ids = backend.end_token_ids
        end = next(iter(backend.end_token_ids), 0)
        try:
            self._core = llguidance.hf.from_tokenizer(backend.tokenizer, eos_token=end)  # type: ignore[arg-type]
        except ValueError:  # it reads only byte-level BPE, and SentencePiece with byte fallback
            self._core = LLTokenizer(TokenizerWrapper(_DecodedTokens(backend.tokenizer, end)))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def bytes_of(self, token: int) -> bytes:
        return self._core.decode_bytes([token]) if token < self._core.vocab_size else b""

    @cached_property
    def _own_tokens(self) -> dict[str, int]:
        """The tokens that were added for tags. A grammar cannot match such a token as text."""
        added = self._tokenizer.get_added_vocab().items()
        return {text: token for text, token in added if self._core.is_special_token(token)}

    def _items(self, mark: str) -> list[str]:
        """Return the parts of a rule that match `mark`, up to any token that ends the reply."""
        tags = sorted((text for text in self._own_tokens if text in mark), key=len, reverse=True)
        items = []
        # llguidance's lexer does not go back, so a brace that JSON could also begin with is a part of its own.
        separators = "|".join([*map(re.escape, tags), WORD, r"\s+", r"\{"])
        for part in filter(None, re.split(f"({separators})", mark)):
            if self._own_tokens.get(part) in self.end_token_ids:
                break
            if part in tags:
                items.append(f"<[{self._own_tokens[part]}]>")
            else:
                items.append(_ANY_WORD if part == WORD else _SPACE_IN_MARK if part.isspace() else literal(part))
        return items

    def sequence(self, mark: str) -> str:
        """Return the part of a rule that matches `mark`, whose white space may vary."""
        return " ".join(self._items(mark)) or '""'

    def text_until(self, name: str, mark: str, text: str = "ANY_TEXT") -> str:
        """Return rules for `text`, which is a terminal, up to the first `mark` and with it."""
        first, *others = self._items(mark.lstrip()) or ['""']
        is_token = first.startswith("<[")
        return f"{name}: {name}_text {' '.join(others)}\n{name}_text{'' if is_token else '[lazy]'}: {text} {first}"

    def matcher(self, grammar: str, prompt: Prompt) -> EscapingMatcher:
        """Return a new matcher of `grammar`'s rule `reply`. A reasoning model may think first, in free text.

        The grammar may use the rules `content_opens` and `content_closes`, which match the model's marks for those.
        """
        if len(grammar) > 4 * MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"The schemas make a grammar of over {4 * MAX_GRAMMAR_CHARACTERS:,} characters. Use fewer."
            )
        if not self.end_token_ids:
            raise ValueError("Structured output needs an end token, and this model has none. Set its `eos_token_id`.")
        marks = self._detokenizer.marks
        ending = self._detokenizer.ending(prompt.tokens)
        opening = ""
        if marks.is_opened_by(ending):
            opening = "thought"
        elif prompt.is_chat and marks.may_open_after(ending):
            opening = f"({SPACE} {self.sequence(marks.reasoning_opens)} thought)?"
        rules = [
            grammar,
            _HEADING,
            f"start: {opening} {SPACE} reply",
            self.text_until("thought", marks.reasoning_closes),
        ]
        for name, own in (("content_opens", marks.content_opens), ("content_closes", marks.content_closes)):
            choices = [self.sequence(mark) for mark in own] if prompt.is_chat else []
            rules.append(f"{name}: {' | '.join(dict.fromkeys([*choices, literal('')]))}")
        return EscapingMatcher(self._compiled("\n".join(rules)).deep_copy(), self._spellings)

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._core)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._core, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(f"The JSON schema cannot be used: {_reason(matcher)}")
        return matcher


def _reason(matcher: LLMatcher) -> str:
    """Return a matcher's error, without its excerpt of the grammar."""
    if _is_stuck(matcher):
        return "no reply can fit it."
    message = matcher.get_error().partition("\n   ")[0].rpartition("failed to compile JSON schema: ")[2]
    return f"{' '.join(message.removesuffix('<non-verbose/>').split())[:300].rstrip(':.')}."


def _is_stuck(matcher: LLMatcher) -> bool:
    return matcher.get_error().startswith("NoExtension")


_VOCABULARIES: WeakKeyDictionary[Backend, Vocabulary] = WeakKeyDictionary()
_BUILDING = threading.Lock()


def vocabulary_of(backend: Backend) -> Vocabulary:
    """Return a backend's vocabulary. The first call builds it, which takes about a second."""
    with _BUILDING:
        if backend not in _VOCABULARIES:
            _VOCABULARIES[backend] = Vocabulary(backend)
        return _VOCABULARIES[backend]


class GrammarMask:
    """A step of `Rules.process` that allows only what keeps a reply valid. Each live prefix has its own matcher."""

    def __init__(self, backend: Backend, grammar: str, prompts: Sequence[Prompt]) -> None:
        vocabulary = vocabulary_of(backend)
        self._end_token_ids = backend.end_token_ids
        self._matchers = {(pool, ROOT): vocabulary.matcher(grammar, prompt) for pool, prompt in enumerate(prompts)}

    def __call__(self, live: Pool, scores: Tensor) -> Tensor:
        if live.tokens.shape[2]:
            self._advance(live.links())
        masks = {matcher: self._allowed(matcher, scores.shape[1]) for matcher in set(self._matchers.values())}
        allowed = torch.from_numpy(np.stack([masks[self._matchers[key]] for key in live.output_keys()]))
        return scores.masked_fill(~to_device(allowed, scores.device), -torch.inf)

    def _advance(self, links: list[Link]) -> None:
        """Equal prefixes share a matcher. A parent's last child takes its matcher, and the others take copies."""
        steps = {key: (self._matchers[parent], token) for key, parent, token in links}
        distinct = list(dict.fromkeys(steps.values()))
        last_tokens = dict(distinct)
        children = {}
        for matcher, token in distinct:
            children[matcher, token] = matcher if last_tokens[matcher] == token else matcher.copy()
        for (_, token), child in children.items():
            child.consume(token)
        self._matchers = {key: children[step] for key, step in steps.items()}

    def _allowed(self, own: EscapingMatcher, size: int) -> np.ndarray:
        known = own.allowed()[:size]
        if own.matcher.is_error() and not _is_stuck(own.matcher):
            raise ValueError(f"The JSON schema is too complex to follow: {_reason(own.matcher)} Simplify it.")
        allowed = np.zeros(size, dtype=bool)  # A model may have more outputs than its tokenizer has tokens.
        allowed[: len(known)] = known
        allowed[self._end_token_ids] = own.is_accepting()
        return allowed
