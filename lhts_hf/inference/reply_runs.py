"""A run of replies: each question under each of several settings, in batches that a stopped run can keep."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from ..data.prompting import Prompter
from ..data.questions import Question
from ..files import Json
from ..lm.sampling_params import SamplingParams
from .engine import check_prompts
from .journal import Journal, digest
from .llm import LLM, for_question
from .replies import Prompt, Reply, numbered
from .text import Detokenizer, ReplyText

REPLIES_VERSION = 2  # of a progress file's entries. Those of version 1 hold only tokens and log p.
_COPIES_AT_ONCE = 8


def shown_temperatures(llm: LLM, params: SamplingParams) -> tuple[float, float]:
    """The long horizon and the myopic temperature: as they were asked for, or as a named sampler uses them."""
    if params.sampler is None:
        stored = llm.backend.defaults.get("long_horizon_temperature")
        return float(params.long_horizon_temperature or stored or 1), params.temperature
    resolved = llm.resolve(params)
    return resolved.long_horizon_temperature or 1.0, resolved.temperature


def _label(llm: LLM, params: SamplingParams) -> str:
    """A named sampler's own label, or else the settings that chose one. Progress files are keyed by these."""
    if params.sampler is not None:
        return llm.resolve(params).label
    label = f"long horizon T={shown_temperatures(llm, params)[0]:g}"
    if params.temperature != 1:
        label += f", myopic T={params.temperature:g}"
    if size := llm.resolve(params).num_particles:
        label += f", {size} particles"
    return label


def labelled_settings(
    llm: LLM, params: SamplingParams, temperatures: Sequence[float] | None, compare_myopic: bool
) -> dict[str, SamplingParams]:
    """`params` at each of `temperatures`, or at their own. `compare_myopic` adds the base model at each, myopically."""
    settings = {}
    for own in [replace(params, long_horizon_temperature=value) for value in temperatures or ()] or [params]:
        settings[_label(llm, own)] = own
        if compare_myopic:
            myopic = round(shown_temperatures(llm, own)[0] * params.temperature, 12)
            base = replace(params, sampler="myopic", long_horizon_temperature=None, temperature=myopic)
            settings[f"myopic T={myopic:g}"] = base
    return settings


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

    def heading(self, label: str, index: int) -> str:
        """`label`, or for a question with a T of its own, the label that shows it."""
        return _label(self.llm, self.params(label, index)) if self.questions[index].temperature else label

    def remarks(self) -> list[str]:
        """What to warn of in these settings."""
        used = dict.fromkeys(self.params(label, i) for label in self.settings for i in range(len(self.questions)))
        return list(dict.fromkeys(filter(None, map(self.llm.remark, used))))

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

    def open_journal(self, path: Path, flags: Json) -> Journal:
        """The progress at `path`, which is refused if another run made it. The settings take its seed, or a new one."""
        first = next(iter(self.settings.values()))
        tokens = [prompt.tokens for prompt in self.prompts]
        temperatures = [question.temperature for question in self.questions]
        model = self.llm.backend.identity()
        identity = {
            "command": "generate",
            "replies_version": REPLIES_VERSION,
            **flags,
            "prompts": digest([tokens, temperatures] if any(temperatures) else tokens),
            "json_schema": first.json_schema,  # the flag may only name its file
            "weights": model.pop("weights", None),
            **{f"the model's {name}": value for name, value in model.items()},
        }
        journal = Journal(path, identity)
        seed = journal.batches[0][1]["seed"] if journal.batches else first.seed
        seed = secrets.randbelow(2**31) if seed is None else seed
        self.settings = {label: replace(params, seed=seed) for label, params in self.settings.items()}
        return journal

    def all_replies(self, journal: Journal) -> list[list[tuple[SamplingParams, Reply]]]:
        """Each question's replies, with the settings of each. Only batches that `journal` lacks are sampled."""
        found: list[list[tuple[SamplingParams, Reply]]] = [[] for _ in self.prompts]
        with tqdm(total=len(self.prompts) * len(self.settings), desc="Generating", unit="prompt") as progress:
            for begin, batch in self.batches(longest_first=True):
                for label in self.settings:
                    for place, reply in enumerate(self._recall(journal, label, begin, batch)):
                        index = batch[place // self.copies]
                        found[index].append((self.params(label, index), reply))
                    progress.update(len(batch))
        return found

    def _recall(self, journal: Journal, label: str, begin: int, batch: list[int]) -> list[Reply]:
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
