"""What the model is sent for a question: the template, the system prompt and the worked examples."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from ..data.chats import Message
from ..data.columns import CHAT_COLUMNS, Row, find_column
from ..data.report import normalise
from ..data.values import as_text
from .options import QuestionOptions
from .questions import Question

_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w -]*)\}")  # other braces, as in \boxed{}, are text


def _column(question: Question, *names: str) -> object:
    return next((value for name, value in question.record.items() if normalise(name) in names), None)


def _worked_answer(example: Question) -> str:
    if example.choices:
        return example.answers[0]
    solution = _column(example, "solution")
    return solution.strip() if isinstance(solution, str) and solution.strip() else example.answers[0]


@dataclass
class Prompter:
    options: QuestionOptions
    examples: Sequence[Question] = ()

    def text(self, question: Question) -> str:
        """The question as it is asked, without the examples and the system prompt."""
        if not isinstance(question.text, str):
            return "\n\n".join(str(message.get("content", "")) for message in self._turns(question))
        choices = "\n".join(
            f"{letter}. {text}" for letter, text in zip(ascii_uppercase, question.choices, strict=False)
        )
        parts = {"context": question.context, "question": question.text, "choices": choices}
        if not self.options.template:
            return "\n\n".join(filter(None, parts.values()))

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            role = normalise(match[1])
            if role in parts and (parts[role] or role in question.columns):
                return parts[role]
            column = find_column(match[1], list(question.record), question.where)
            if column == question.columns["answer"]:
                raise ValueError(f"{match[0]} would show the model the answer.")
            value = question.record[column]
            return ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)

        if not any(match[1] for match in _FIELD.finditer(self.options.template)):
            raise ValueError("--template names no column, so every prompt would be the same. Put {question} in it.")
        try:
            return _FIELD.sub(fill, self.options.template)
        except ValueError as error:
            raise ValueError(f"--template: {error} For a brace as text, write it twice.") from None

    def _turns(self, question: Question) -> list[Message]:
        if isinstance(question.text, str):
            return [{"role": "user", "content": self.text(question)}]
        if self.options.template or question.context or question.choices:
            raise ValueError(f"{question.where}: a list of messages takes no template, context or choices. Give text.")
        return question.text[:-1] if question.text[-1]["role"] == "assistant" else question.text

    def row(self, question: Question) -> Row:
        """The whole prompt, as a row of data."""
        system = self.options.system_prompt or as_text(_column(question, "system", "system_prompt"))
        if self.options.chat or not isinstance(question.text, str):
            turns = self._turns(question)
            own = [turn for turn in turns[:1] if turn["role"] == "system"]
            messages = [{"role": "system", "content": system}] if system else list(own)
            for example in self.examples:
                messages += [turn for turn in self._turns(example) if turn["role"] != "system"]
                messages.append({"role": "assistant", "content": _worked_answer(example)})
            extras = {name: value for name in CHAT_COLUMNS if (value := _column(question, name))}
            return {"messages": messages + turns[len(own) :], **extras}
        ending = "\n" if self.examples and not self.options.template else ""
        shown = [self.text(example) + ending for example in self.examples]
        shown = [
            text + " " * (not text[-1:].isspace()) + _worked_answer(example)
            for text, example in zip(shown, self.examples, strict=True)
        ]
        return {"prompt": "\n\n".join(filter(None, [system, *shown, self.text(question) + ending]))}

    def stop_strings(self) -> list[str]:
        """After examples in plain text, a model goes on to make up another one, whose answer must not be marked."""
        if self.options.stop or self.options.chat or not self.examples or not isinstance(self.examples[0].text, str):
            return self.options.stop or []
        opening = (self.options.template or "").partition("{")[0].strip()
        has_paragraphs = any("\n\n" in _worked_answer(example) for example in self.examples)
        if has_paragraphs and not opening:
            raise ValueError("The examples' answers hold blank lines, so a reply's end is unclear. Give --stop.")
        return ["\n\n"] * (not has_paragraphs) + [f"\n{opening}"] * bool(opening)
