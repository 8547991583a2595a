"""A reply's tokens as text, with stop strings, in pieces that are never taken back."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

_UNFINISHED = "\ufffd"  # what a character decodes to until its last byte has come


@dataclass
class ReplyText:
    """`lead` is the end of a prompt that the reply continues. Some tokenizers drop a first token's space without it."""

    tokenizer: PreTrainedTokenizerBase
    lead: list[int]
    stop: Sequence[str]
    keep_special_tokens: bool = False
    sent: int = 0  # characters

    def _decode(self, tokens: list[int]) -> str:
        skip = not self.keep_special_tokens
        return str(self.tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False))

    def read(self, tokens: list[int]) -> tuple[str, bool]:
        """The text up to the first stop string, and whether there is one."""
        lead = self._decode(self.lead)
        whole = self._decode(self.lead + tokens)
        text = whole[len(lead) :] if whole.startswith(lead) else self._decode(tokens)
        places = [place for stop in self.stop if (place := text.find(stop)) >= 0]
        return text[: min(places, default=None)], bool(places)

    def advance(self, tokens: list[int], is_last: bool) -> str:
        """What `tokens` add to the pieces so far. Until the last, what may yet become a stop string is held back."""
        text, _ = self.read(tokens)
        end = len(text)
        if not is_last:
            text = text.rstrip(_UNFINISHED)
            starts = range(self.sent, len(text))
            end = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self.stop)), len(text))
        piece = text[self.sent : end]
        self.sent += len(piece)
        return piece
