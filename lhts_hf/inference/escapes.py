"""Let a JSON string use any of JSON's escapes, wherever the character that one stands for fits the schema.

llguidance has no `\\/`, and in a key, or in a string with a pattern, a format or an enum, it takes `\\u` only for
control characters. Masking the others would alter a valid string: "caf\\u00e9" would become "caf\\u0009". So an escape
is held back until it is whole, and llguidance is then given the character itself.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import regex
from llguidance import LLMatcher, LLTokenizer

_HEX = rb"[0-9a-fA-F]"
_PAIR = rb"\\u[dD][89abAB]%b{2}\\u[dD][c-fC-F]%b{2}" % (_HEX, _HEX)
_ESCAPE = regex.compile(rb'%b|\\u(?:[0-9a-cefA-CEF]%b|[dD][0-7])%b{2}|\\["\\/bfnrt]' % (_PAIR, _HEX, _HEX))
_QUOTE = regex.compile(b'"')
_QUOTE_OR_BACKSLASH = regex.compile(rb'["\\]')
_HIGH, _LOW = 0xD800, 0xDC00  # where the two halves of a surrogate pair begin
_ESCAPABLE = regex.compile(rb'[^0-9A-Za-z"\x80-\xbf]')  # No encoder escapes an ASCII letter or digit.


class _Scan(NamedTuple):
    """Some bytes of a reply, split before an escape that is not yet whole."""

    whole: bytes  # as they were written
    plain: bytes  # the same, with each escape that JSON does not need replaced by its character
    unfinished: bytes
    in_string: bool


def _plain_spelling(character: str) -> bytes:
    """Spell a character inside a JSON string, with an escape only if JSON needs one."""
    return json.dumps(character, ensure_ascii=False)[1:-1].encode()


def _scan(text: bytes, in_string: bool) -> _Scan | None:
    """Read `text`, which begins inside a JSON string or outside one. Return None if it holds an invalid escape."""
    plain = b""
    start = 0
    while special := (_QUOTE_OR_BACKSLASH if in_string else _QUOTE).search(text, start):
        plain += text[start : special.start()]
        if special[0] == b'"':
            plain += b'"'
            start, in_string = special.end(), not in_string
        elif not (escape := _ESCAPE.match(text, special.start(), partial=True)):
            return None
        elif escape.partial:
            return _Scan(text[: escape.start()], plain, escape[0], True)
        else:
            plain += _plain_spelling(json.loads(b'"%b"' % escape[0]))
            start = escape.end()
    return _Scan(text, plain + text[start:], b"", in_string)


def _characters_of(unfinished: bytes) -> list[range]:
    """Return the code points that an unfinished `\\u` escape can still stand for, alone or as a surrogate pair."""
    digits = unfinished.replace(b"\\", b"").replace(b"u", b"")
    first, last = (int(digits[:4].ljust(4, fill), 16) for fill in (b"0", b"f"))
    if last < _HIGH or first > 0xDFFF:
        return [range(first, last + 1)]
    low_first, low_last = (int((digits[4:] or b"d").ljust(4, fill), 16) for fill in (b"0", b"f"))
    start = 0x10000 + (max(first, _HIGH) - _HIGH) * 1024 + max(low_first, _LOW) - _LOW
    stop = 0x10000 + (min(last + 1, _LOW) - _HIGH - 1) * 1024 + low_last + 1 - _LOW
    return [range(first, _HIGH), range(start, stop)]


class Spellings:
    """The tokens of one vocabulary that can begin or continue an escape, and the tokens that spell given bytes."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self.size = tokenizer.vocab_size
        self.texts = [b"" if tokenizer.is_special_token(t) else tokenizer.decode_bytes([t]) for t in range(self.size)]
        self.byte_tokens = {text[0]: token for token, text in enumerate(self.texts) if len(text) == 1}
        self.escapable = np.flatnonzero([bool(_ESCAPABLE.match(text)) for text in self.texts])
        self.continuing = lru_cache(64)(self._continuing)
        self.tokens_of = lru_cache(1 << 16)(self._tokens_of)

    def _continuing(self, in_string: bool, unfinished: bytes) -> list[tuple[_Scan, list[int]]]:
        """List the tokens that may follow `unfinished` and that llguidance may have ruled out for an escape."""
        found = defaultdict(list)
        for token, text in enumerate(self.texts):
            if unfinished and not (text and _ESCAPE.match(unfinished + text, partial=True)):
                continue
            scan = _scan(unfinished + text, in_string) if unfinished or b"\\" in text else None
            if scan and (scan.unfinished or scan.plain != scan.whole):
                found[scan].append(token)
        return list(found.items())

    def _tokens_of(self, text: bytes) -> list[int] | None:
        """Return tokens that spell exactly `text`, or None if the vocabulary has none."""
        if all(byte in self.byte_tokens for byte in text):
            return [self.byte_tokens[byte] for byte in text]
        tokens = self._tokenizer.greedy_tokenize(text.decode(errors="replace"))
        return tokens if self._tokenizer.decode_bytes(tokens) == text else None


@dataclass(eq=False)
class EscapingMatcher:
    """Follows one reply through a grammar, and says which tokens may come next.

    Attributes:
        matcher: llguidance's matcher, which has read all of the reply but `unfinished`.
        in_string: Whether the quotation marks so far put the reply inside a JSON string.
        unfinished: The beginning of an escape.
    """

    matcher: LLMatcher
    spellings: Spellings
    in_string: bool = False
    unfinished: bytes = b""

    def copy(self) -> "EscapingMatcher":
        return EscapingMatcher(self.matcher.deep_copy(), self.spellings, self.in_string, self.unfinished)

    def is_accepting(self) -> bool:
        return not self.unfinished and self.matcher.is_accepting()

    def consume(self, token: int) -> None:
        text = self.unfinished + (self.spellings.texts[token] if token < self.spellings.size else b"")
        scan = _scan(text, self.in_string)
        # A JSON string holds no raw line break. So where one fits, the reply is in free text or between two values.
        is_outside = not self.unfinished and scan != (text, text, b"", False) and self._fits(text + b"\n")
        if is_outside or scan is None or b"\\" not in text:
            self.matcher.consume_token(token)
        elif tokens := self._reading(scan):
            self.matcher.consume_tokens(tokens)
        self.in_string, self.unfinished = (False, b"") if is_outside or not scan else (scan.in_string, scan.unfinished)

    def allowed(self) -> np.ndarray:
        """Return for each token of the vocabulary whether it may come next."""
        allowed = self._allowed_after(self.spellings.tokens_of(self.unfinished))
        if self.matcher.is_stopped():
            return allowed
        for scan, tokens in self.spellings.continuing(self.in_string, self.unfinished):
            if not allowed[tokens[0]] and (reading := self._reading(scan)) is not None:
                allowed[tokens] = not scan.unfinished or self._can_finish(reading, scan.unfinished)
        return allowed

    def _takes(self, tokens: list[int] | None) -> bool:
        return tokens is not None and (not tokens or self.matcher.validate_tokens(tokens) == len(tokens))

    def _fits(self, text: bytes) -> bool:
        return self._takes(self.spellings.tokens_of(text))

    def _reading(self, scan: _Scan) -> list[int] | None:
        """Return the tokens by which llguidance takes the whole part of `scan`, or None if it does not fit."""
        return next(filter(self._takes, map(self.spellings.tokens_of, (scan.whole, scan.plain))), None)

    def _allowed_after(self, tokens: list[int] | None) -> np.ndarray:
        """Return llguidance's own mask after `tokens`, which is empty if they do not fit."""
        if not self._takes(tokens):
            return np.zeros(self.spellings.size, dtype=bool)
        matcher = self.matcher
        if tokens:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(tokens)
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        return np.unpackbits(bits, count=self.spellings.size, bitorder="little").astype(bool)

    def _can_finish(self, before: list[int], unfinished: bytes) -> bool:
        """Say whether the escape that `unfinished` begins can stand for a character that fits after `before`."""
        if unfinished in (b"\\", b"\\u"):
            return bool(self._allowed_after(before)[self.spellings.escapable].any())
        return any(self._takes_one_of(characters, before) for characters in _characters_of(unfinished))

    def _takes_one_of(self, characters: range, before: list[int]) -> bool:
        code = characters.start
        while code < characters.stop:
            spelled = _plain_spelling(chr(code))
            tokens = self.spellings.tokens_of(spelled)
            taken = self.matcher.validate_tokens(before + tokens) - len(before) if tokens else 0
            if tokens and taken == len(tokens):
                return True
            # UTF-8 gives 6 bits to each later byte. All characters that share the refused byte are passed over.
            step = 64 ** (len(spelled) - 1 - taken) if code > 0x7F and tokens and len(tokens) == len(spelled) else 1
            code = (code // step + 1) * step
        return False
