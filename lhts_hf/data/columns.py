"""Decide which columns of a record matter, and what each of them means."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .report import Report, listing, normalise, suggestion

Row = Mapping[str, Any]
# Where a value came from ("train.csv, line 7"), and the value: a mapping of columns, a bare text, or None if blank.
Record = tuple[str, Row | str | None]

MAX_ROW_CHARS = 32_000_000
TEMPERATURE = "long_horizon_temperature"
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
TOKEN_COLUMNS = ("labels", *MASKS, "position_ids", "seq_lengths")
CHAT_COLUMNS = ("tools", "documents", "chat_template_kwargs")

OWN_NAMES = ("text", "prompt", "messages", "input_ids")
_CONVERSATIONS = ("conversations", "conversation")
_QUESTIONS = ("instruction", "question", "problem", "query", "input")
_ANSWERS = ("output", "response", "completion", "solution", "answer")
_SYSTEMS = ("system", "system_prompt")
CONTENT_NAMES = (*OWN_NAMES, *_CONVERSATIONS, *_QUESTIONS)
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# Columns that a user would expect to count, so that leaving one out is reported.
_NOTABLE = {*CONTENT_NAMES, *_ANSWERS, *_SYSTEMS, *_MEDIA, *CHAT_COLUMNS, "functions", "chat_template"}


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader looks for: `text_column`, `any_of` some names, or else those of a kind of row."""

    text_column: str | None = None
    any_of: tuple[str, ...] = ()

    def fit(self, names: Iterable[str]) -> int:
        """How surely these are the column names of a table with what is wanted: 0 for not at all, up to 2."""
        present = {normalise(name[:1000]) for name in names}
        if self.any_of or self.text_column is not None:
            return 2 * any(normalise(name) in present for name in self.any_of or [str(self.text_column)])
        if present & {*OWN_NAMES, *_CONVERSATIONS}:
            return 2
        return 0 if present.isdisjoint(_QUESTIONS) else 1 if present.isdisjoint(_ANSWERS) else 2

    def missing(self, names: Sequence[str], where: str) -> ValueError:
        found = f"Columns found: {listing(name for name in names if name.strip())}."
        if wanted := self.any_of or ([] if self.text_column is None else [self.text_column]):
            either = " or ".join(map(repr, wanted))
            return ValueError(f"{where}: there is no column {either}. {found}{suggestion(wanted[0], names)}")
        return ValueError(
            f"{where}: there is no column named text, prompt, messages, conversations, instruction, question or "
            f"input_ids. {found} "
            "Rename a column, add a header row if there is none, or name the column to use with --text_column."
        )

    def required(self, names: Sequence[str], where: str) -> list[str]:
        """The columns without which a row is of no use."""
        if self.any_of:
            present = set(map(normalise, names))
            return [find_column(name, names, where) for name in self.any_of if normalise(name) in present][:1]
        chosen = self.choose(names, where, Report())
        return [chosen[column] for column in chosen if column not in (*CHAT_COLUMNS, "system", "history", "context")]

    def to_read(self, names: Sequence[str], where: str, report: Report) -> list[str]:
        """The columns that may be used. Leaving out the rest keeps images and audio from being decoded."""
        if self.any_of:
            return list(names)
        chosen = self.choose(names, where, report)
        may_be_chat = "messages" in chosen or "prompt" in chosen
        return [name for name in names if name in chosen.values() or (may_be_chat and is_template_variable(name))]

    def choose(self, names: Sequence[str], where: str, report: Report) -> dict[str, str]:
        """Map each column of the result to the name that it has in the source."""
        if not self.fit(names):
            raise self.missing(names, where)
        present = {normalise(name) for name in names}
        chosen = {}
        if self.text_column is not None:
            chosen["text"] = find_column(self.text_column, names, where)
        elif {"text", "prompt"} <= present and not present & {"input_ids", "messages", "completion"}:
            raise ValueError(
                f"{where}: either text or prompt could be meant. Columns found: {listing(names)}. "
                "Choose one with --text_column, or rename text to completion if it answers the prompt."
            )
        used: list[str] = []
        for column, spellings in {**({} if chosen else _layout(present)), TEMPERATURE: [TEMPERATURE]}.items():
            for name in [name for name in spellings if name in present and name not in used][:1]:
                chosen[column] = find_column(name, names, where, exact=False)
                used.append(name)
        # Beside a prompt or a question, an unknown column is often the answer or the choices under another name.
        is_open = "question" in chosen or ("prompt" in chosen and "completion" not in chosen)
        rivals = present - {""} if is_open else present & _NOTABLE
        if self.text_column is None and (ignored := sorted(rivals - set(used))):
            report.note(f"using {listing(used)} and ignoring {listing(ignored)}.", where)
        return chosen


def _layout(present: Collection[str]) -> dict[str, Sequence[str]]:
    """For the first layout that fits, the names under which each of its columns may come."""
    chat = {"tools": ["tools", "functions"], "documents": ["documents"], "chat_template_kwargs": CHAT_COLUMNS[2:]}
    if "input_ids" in present:
        return {name: [name] for name in ("input_ids", *TOKEN_COLUMNS)}
    if "messages" in present:
        return {"messages": ["messages"], **chat}
    if "prompt" in present:
        return {"prompt": ["prompt"], "completion": ["completion"], **chat}
    if "text" in present:
        return {"text": ["text"]}
    if any(name in present for name in _CONVERSATIONS):
        return {"messages": _CONVERSATIONS, "system": _SYSTEMS, **chat}
    question = {"question": _QUESTIONS, "context": ["input", "context"]}
    if any(name in present for name in _ANSWERS):
        return {**question, "answer": _ANSWERS, "system": _SYSTEMS, "history": ["history"], **chat}
    return question


def is_template_variable(name: str) -> bool:
    """Whether a chat row keeps a column of this name for its template, which may or may not read it."""
    return name.isidentifier() and normalise(name) not in {*_NOTABLE, *TOKEN_COLUMNS, "id"}


def find_column(wanted: str, names: Sequence[str], where: str, exact: bool = True) -> str:
    """The one name that is a spelling of `wanted`. With `exact`, that very spelling wins over others."""
    matches = [name for name in names if normalise(name) == normalise(wanted)]
    if not matches:
        raise Wanted(wanted).missing(names, where)
    if len(matches) > 1 and not (exact and matches.count(wanted) == 1):
        found = f"Columns found: {listing(names)}."
        raise ValueError(f"{where}: {len(matches)} columns could be {wanted!r}. {found} Rename or remove all but one.")
    return wanted if wanted in matches else matches[0]
