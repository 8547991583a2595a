"""Showing a model's text in a terminal."""

import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

_INDENT = "    "


def escaped(text: str) -> str:
    """Spell out control characters, so that they cannot drive the terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def _indented(text: str) -> str:
    return escaped(text).replace("\n", "\n" + _INDENT)


def printable(text: str) -> str:
    """Indent the text, and spell out control characters so that they cannot drive the terminal."""
    return _INDENT + _indented(text)


class TerminalStreamer:
    """A streamer for `generate` that prints a labelled prompt and its output as `printable` would, as it comes."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", label: str, start_tokens: int = 1) -> None:
        from transformers import TextStreamer

        self.start_tokens = start_tokens  # how many of the prompt's tokens the user did not write
        self.heading = f"[{label}]\n{_INDENT}"
        self.words = TextStreamer(tokenizer, skip_special_tokens=True)  # it waits for whole words and characters
        vars(self.words)["on_finalized_text"] = self._show

    def _show(self, text: str, stream_end: bool = False) -> None:
        print(self.heading + _indented(text), end="\n\n" if stream_end else "", flush=True)
        self.heading = ""

    def put(self, value: "Tensor") -> None:
        self.words.put(value[:, self.start_tokens :] if value.ndim == 2 else value)  # the prompt comes first

    def end(self) -> None:
        self.words.end()
