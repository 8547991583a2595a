"""Ending an output at a piece of text, for every method of decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..lm.decode_loop import Extension, Prediction
from ..lm.decode_pools import Pool
from ..lm.sampling_traces import IndependentRows, Trace

StopRule = Callable[[list[int]], bool]  # from an output's tokens so far, whether it has ended


@dataclass
class StopStrings:
    """A `StopRule`. White space at the start of a reply does not count, so a blank line there does not end it."""

    tokenizer: PreTrainedTokenizerBase
    strings: Sequence[str]

    def __call__(self, tokens: list[int]) -> bool:
        reach = 1 + max(len(string.encode()) for string in self.strings)  # a token holds at least a byte
        tail = str(self.tokenizer.decode(tokens[-reach:], skip_special_tokens=True))
        return any(string in tail for string in self.strings) and self.reply(tokens)[1]

    def reply(self, tokens: list[int]) -> tuple[str, bool]:
        """The text before the first stop string, and whether there was one."""
        text = str(self.tokenizer.decode(tokens, skip_special_tokens=True)).lstrip()
        places = [text.index(string) for string in self.strings if string in text]
        return text[: min(places, default=None)].rstrip(), bool(places)


def stopped_slots(stop: StopRule, pool: Pool, parents: Tensor) -> Tensor:
    """Which slots have ended. With `stop` given, this is the `should_stop` of particles."""
    stopped = torch.zeros_like(pool.filled)
    stopped[pool.filled] = torch.tensor([stop(row) for row in pool.tokens[pool.filled].tolist()], dtype=torch.bool)
    return stopped


@dataclass
class StoppingRows(IndependentRows):
    """Independent rows that also end by a rule. Use one for a single batch."""

    stop: StopRule | None = None
    written: dict[int, list[int]] = field(default_factory=dict)

    def step(self, state: Trace, prediction: Prediction) -> tuple[Trace, Extension]:
        state, extension = super().step(state, prediction)
        if self.stop is None:
            return state, extension
        for row, token in zip(state.running.tolist(), extension.tokens.tolist(), strict=True):
            self.written.setdefault(row, []).append(token)
        going = torch.tensor([not self.stop(self.written[row]) for row in state.running.tolist()], dtype=torch.bool)
        return state._replace(running=state.running[going]), Extension(*(part[going] for part in extension))
