"""Questions and their answers, from the columns of any source."""

import ast
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase

from ..data.chats import Message, as_text_or_messages
from ..data.columns import Row, find_column
from ..data.fields import iter_records
from ..data.report import listing, normalise, shorten
from ..data.values import as_text
from .options import QuestionOptions

logger = logging.getLogger(__name__)

_NAMES = {
    "question": ("question", "problem", "prompt", "query", "instruction", "input", "messages", "text"),
    "answer": (
        *("answer", "answers", "final_answer", "correct_answer", "answerkey", "answer_key", "target", "gold"),
        *("ground_truth", "expected", "label", "solution", "output", "response", "completion"),
    ),
    "context": ("context", "passage", "article", "paragraph", "story", "body", "input"),
    "choices": ("choices", "options", "endings"),
}


@dataclass(frozen=True)
class Question:
    where: str
    text: str | list[Message]
    answers: list[str]  # any of them is right. With `choices`, they are letters.
    context: str
    choices: list[str]
    record: Row
    columns: Mapping[str, str]  # the record's names for question, answer, and any context and choices

    @property
    def identity(self) -> str:
        return json.dumps([self.context, self.text, self.choices])


def _find_columns(record: Row, where: str, options: QuestionOptions) -> dict[str, str]:
    named = {role: getattr(options, f"{role}_column") for role in _NAMES}
    columns = {role: find_column(name, list(record), where) for role, name in named.items() if name}
    for role, spellings in _NAMES.items():
        free = {normalise(name) for name in record if name not in columns.values()}
        found = next((name for name in spellings if name in free), None)
        if role not in columns and found:
            columns[role] = find_column(found, list(record), where)
        elif role not in columns and role in ("question", "answer"):
            raise ValueError(
                f"{where}: there is no {role} column. Columns found: {listing(record)}. Name it with --{role}_column."
            )
    return columns


def _unpacked(value: object, is_plural: bool) -> object:
    """The list or mapping that a table's cell spells out, in JSON or as Python prints it. `[0, 1]` can be an answer."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and (is_plural or {'"', "'"} & set(value)):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                parsed = parse(value.strip())
                return parsed if is_plural or isinstance(parsed, list) else value
    return value


def _texts(value: object) -> list[str]:
    """A value, a list, or SQuAD's and TriviaQA's mappings, as a list of texts."""
    if isinstance(value, Mapping) and (keys := [key for key in ("text", "value", "aliases") if key in value]):
        return _texts([value[key] for key in keys])
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [("yes" if value else "no") if isinstance(value, bool) else as_text(value).strip()]


def _choices(record: Row, column: str | None) -> dict[str, str]:
    """The choices under the source's own labels. With no column of them, they can be in columns A, B and so on."""
    if column is None:
        names = {normalise(name).removeprefix("option").removeprefix("choice").strip("_"): name for name in record}
        letters = ascii_uppercase[: next((i for i, c in enumerate(ascii_uppercase) if c.lower() not in names), None)]
        found = {letter: _texts(record[names[letter.lower()]])[0] for letter in letters if len(letters) > 1}
        return {letter: text for letter, text in found.items() if text}
    value = _unpacked(record[column], is_plural=True)
    labels = list(ascii_uppercase)
    if isinstance(value, Mapping):
        labels = _texts(value.get("label", labels) if "text" in value else list(value))
        value = value["text"] if "text" in value else list(value.values())
    if not isinstance(value, list | tuple) or not 2 <= len(value) <= len(ascii_uppercase):
        raise ValueError(f'must be a list of 2 to 26 choices, such as ["red", "blue"], not {shorten(value)}')
    return dict(zip(labels, _texts(value), strict=False))


def _question(where: str, record: Row, options: QuestionOptions) -> Question:
    columns = _find_columns(record, where, options)
    name = columns["question"]
    try:
        text = as_text_or_messages(record[name])
        if not (text.strip() if isinstance(text, str) else text):
            raise ValueError("is empty. Fill it in, or remove the row")
        name = columns["answer"]
        answers = [answer for answer in _texts(_unpacked(record[name], normalise(name).endswith("s"))) if answer]
        if not answers:
            raise ValueError("is empty, so no reply could be right. Fill it in, or remove the row")
        name = columns.get("context", "")
        context = "\n\n".join(_texts(record[name])) if name else ""
        name = columns.get("choices", "")
        choices = list(_choices(record, name or None).values())
    except ValueError as error:
        raise ValueError(f"{where}: column {name!r} {error}.") from None
    return Question(where, text, list(dict.fromkeys(answers)), context, choices, record, columns)


def iter_questions(
    source: str,
    options: QuestionOptions,
    split: str | None = None,
    config_name: str | None = None,
    stream: bool = False,
) -> Iterator[Question]:
    candidates = [options.question_column] if options.question_column else _NAMES["question"]
    try:
        for where, record in iter_records(source, candidates, split, config_name, stream, plain_text=False):
            yield _question(where, record, options)
    except ValueError as error:
        needs_flag = "there is no column 'question' or" in str(error)
        raise ValueError(f"{error}{' Name it with --question_column.' * needs_flag}") from None


def _names_of_choices(question: Question, style: str) -> list[str]:
    first = {"index from 0": 0, "index from 1": 1}.get(style)
    if first is not None:
        return [str(first + index) for index in range(len(question.choices))]
    names = question.choices if style == "text" else _choices(question.record, question.columns.get("choices"))
    return [name.casefold() for name in names]


def with_lettered_answers(questions: Sequence[Question]) -> list[Question]:
    """Turn the answers of multiple choice into letters. One way of naming a choice must fit the whole source."""
    misfits: dict[str, list[Question]] = {}
    lettered: dict[str, list[Question]] = {}
    for style in ("label", "text", "index from 0", "index from 1"):
        misfits[style] = []
        lettered[style] = []
        for question in questions:
            names = _names_of_choices(question, style)
            given = [answer.casefold() for answer in question.answers]
            given = given if style == "text" else [answer.removesuffix(".0").strip("(). ") for answer in given]
            letters = [letter for letter, name in zip(ascii_uppercase, names, strict=False) if name in given]
            if question.choices and not set(given) <= set(names):
                misfits[style].append(question)
            lettered[style].append(replace(question, answers=letters) if question.choices else question)
    fitting = [style for style in misfits if not misfits[style]]
    if not fitting:
        first = min(misfits.values(), key=len)[0]
        raise ValueError(
            f"{first.where}: the answer {listing(first.answers)} is none of the choices {listing(first.choices)}. "
            "Give a letter, an index or the choice's text, in the same way on every row."
        )
    if other := next((style for style in fitting if lettered[style] != lettered[fitting[0]]), None):
        logger.warning("Answers are read as a choice's %s, but its %s fits too. Letters are safer.", fitting[0], other)
    return lettered[fitting[0]]
