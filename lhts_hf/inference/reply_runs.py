"""A run of replies: each question under each of several settings, in batches that a stopped run can keep."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from ..data.prompting import Prompter
from ..data.questions import Question
from ..files import Json
from ..lm.sampling_params import SamplingParams
from .engine import check_prompts
from .journal import Journal
from .llm import LLM, for_question
from .replies import Prompt, Reply, numbered
from .text import Detokenizer, ReplyText

REPLIES_VERSION = 2  # of a progress file's entries. Those of version 1 hold only tokens and log p.
_COPIES_AT_ONCE = 8


@dataclass
class ReplyRun:
    """Gives the replies that `LLM.generate` gives to the same questions, with each repeated `copies` times in a row.

    Args:
        settings: the settings to reply with, each under its label.
        batch_size: how many questions are decoded at once.
    """

    llm: LLM
    prompter: Prompter
    questions: Sequence[Question]
    settings: dict[str, SamplingParams]
    copies: int = 1
    batch_size: int = 8

    def __post_init__(self) -> None:
        self.prompts = self.llm.ask(self.prompter, self.questions)
        self._copies = numbered([prompt._replace(copy=None) for prompt in self.prompts for _ in range(self.copies)])
        for params in self.settings.values():
            check_prompts(self.llm.backend, self.prompts, params)

    def params(self, label: str, index: int) -> SamplingParams:
        """The settings of one question, which may have a T of its own."""
        return for_question(self.settings[label], self.questions[index], self.prompter)

    def batches(self, longest_first: bool = False) -> Iterator[tuple[int, list[int]]]:
        """The places of each batch's questions, after the number of questions before it."""
        order = list(range(len(self.prompts)))
        if longest_first:
            order.sort(key=lambda index: -len(self.prompts[index].tokens))
        for begin in range(0, len(order), self.batch_size):
            yield begin, order[begin : begin + self.batch_size]

    def sample(self, label: str, batch: list[int], scores: bool = True) -> list[Reply]:
        """The replies to one batch. Those to one question are next to each other."""
        prompts = [self._copies[index * self.copies + copy] for index in batch for copy in range(self.copies)]
        params = [self.params(label, index) for index in batch for _ in range(self.copies)]
        self.llm.batch_size = len(batch) * min(self.copies, _COPIES_AT_ONCE) * self.llm.resolve(params[0]).branches
        return self.llm.sample(prompts, params, scores=scores, calibration=self._copies)

    def recall(self, journal: Journal, label: str, begin: int, batch: list[int]) -> list[Reply]:
        """The replies to one batch from `journal`, where they are stored first if it lacks them."""
        stored = journal.recall([label, begin], partial(self._entry, label, batch))
        if "replies" in stored:
            return [_from_json(reply) for reply in stored["replies"]]
        prompts = [self.prompts[index] for index in batch for _ in range(self.copies)]
        return list(map(self._from_tokens, prompts, stored["outputs"], stored["log_p"]))

    def _entry(self, label: str, batch: list[int]) -> Json:
        return {"seed": self.settings[label].seed, "replies": [asdict(reply) for reply in self.sample(label, batch)]}

    def _from_tokens(self, prompt: Prompt, tokens: list[int], log_p: float) -> Reply:
        """A reply from an entry of version 1. Its pool was not kept, and stays empty."""
        has_ended = tokens[-1] in self.llm.backend.end_token_ids
        text = ReplyText(Detokenizer(self.llm.tokenizer), prompt.tokens, continues=not prompt.is_chat)
        for token in tokens[:-1] if has_ended else tokens:
            text.add(token)
        text.end()
        return Reply(text.text, tokens, log_p, "stop" if has_ended else "length", text.final)


def _from_json(stored: Json) -> Reply:
    return Reply(**{**stored, "pool": [Reply(**member) for member in stored["pool"]]})
