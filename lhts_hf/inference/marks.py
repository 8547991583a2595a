"""The marks that set a reply's reasoning, content and tool calls apart, and reading a reply by them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import regex

from ..files import Json
from .calls import Call, CallForm, loosely, read_call

Progress = Literal["writing", "cut", "ended"]  # a reply is "ended" only if the model wrote its end token
_LONGEST_MARK = 400  # characters at a text's end that may be the start of a mark
_GAP = regex.compile(r"\s*\n| (?! )|")  # parts a mark from the text after it, whose indentation is its own


@dataclass
class ParsedReply:
    """The parts of a reply. `fault` says why a call was left in `content`, if one was."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    fault: str | None = None


def _without_gap(text: str) -> str:
    return _GAP.sub("", text, count=1) if text.strip() else ""


def _settled(text: str, pattern: str) -> str:
    """Return `text` without an ending that may yet become a match of `pattern`."""
    found = regex.compile(pattern).search(text, max(0, len(text) - _LONGEST_MARK), partial=True)
    return text[: found.start()] if found else text


@dataclass(frozen=True)
class ReplyMarks:
    """One model's marks. `template_marks.marks_of` reads them off its chat template.

    Attributes:
        reasoning_opens: The mark before reasoning, which the prompt may already have written.
        reasoning_closes: The mark after reasoning.
        can_reason: Whether the chat template knows of reasoning.
        closes_any_message: Whether `reasoning_closes` also ends the user's message, as with gpt-oss's channels.
        content_opens: The marks that may stand before the content. The first is the template's own.
        content_closes: The marks that may stand after the content. The first is the template's own.
        forms: The forms of tool calls that the model writes. The first is the template's own.
        fault: Why the template shows no form of calls, if it does not.
    """

    reasoning_opens: str = "<think>"
    reasoning_closes: str = "</think>"
    can_reason: bool = False
    closes_any_message: bool = False
    content_opens: tuple[str, ...] = ()
    content_closes: tuple[str, ...] = ()
    forms: tuple[CallForm, ...] = ()
    fault: str | None = None

    @cached_property
    def spelling(self) -> str:
        """The marks of reasoning and calls, joined. A special token that is part of one must stay in a reply's text."""
        calls = (mark for form in self.forms for mark in form.marks)
        return "\n".join([self.reasoning_opens, self.reasoning_closes, *calls])

    def is_opened_by(self, prompt: str) -> bool:
        """Return whether a reply to `prompt` starts inside its reasoning."""
        return prompt.rstrip().endswith(self.reasoning_opens)

    def may_open_after(self, prompt: str) -> bool:
        """Return whether a reply to a chat's `prompt` may begin reasoning. It may not if the prompt has closed that."""
        return self.can_reason and (self.closes_any_message or not prompt.rstrip().endswith(self.reasoning_closes))

    def content_start(self, text: str, opened: bool) -> int | None:
        """Return where the text after any reasoning starts, or None if the reasoning has not ended."""
        if not (opened or text.lstrip().startswith(self.reasoning_opens)):
            return 0
        place = text.find(self.reasoning_closes)
        return None if place < 0 else place + len(self.reasoning_closes)

    def stops_from(self, text: str, opened: bool) -> int | None:
        """Return where stop strings begin to act, which is past the reasoning and the mark that opens the content."""
        start = self.content_start(text, opened)
        if self.can_reason and text.strip() and self.reasoning_opens.startswith(text.lstrip()):
            return None
        for mark in self.content_opens if start is not None else ():
            if found := regex.compile(loosely(mark)).match(text, start, partial=True):
                return None if found.partial else found.end()
        return start

    def final(self, text: str, opened: bool, continues: bool = False) -> str | None:
        """Return what follows the reasoning, with any calls spelled as JSON, or None if the reasoning was cut off.

        A reply that `continues` a plain text may close reasoning that began anywhere in that text.
        """
        start = self.content_start(text, opened)
        if start is None:
            return None
        if continues and start == 0:
            return text.rpartition(self.reasoning_closes)[2].strip()
        are_json = not self.forms or self.forms[0].keys == ("name", "arguments") or not self.forms[0].opens.strip()
        parsed = self.parse(text, opened, {} if are_json else None, "ended")
        calls = [json.dumps(call._asdict(), ensure_ascii=False) for call in parsed.calls]
        return "\n".join([parsed.content, *calls]).strip()

    def parse(self, text: str, opened: bool, schemas: Mapping[str, Json] | None, progress: Progress) -> ParsedReply:
        """Split a reply into its parts.

        While the reply is being written, this gives only a beginning of the reasoning and content that the whole
        reply will have, and no calls. So a stream does not depend on where its pieces were cut.

        Args:
            opened: Whether the prompt began the reasoning.
            schemas: The parameters of each function that may be called. With None, any may be.
        """
        is_writing = progress == "writing"
        parsed = ParsedReply()
        start = self.content_start(text, opened)
        if start == 0 and is_writing and self.reasoning_opens.startswith(text.lstrip()):
            return parsed
        if start != 0:
            thought = text if start is None else text[: start - len(self.reasoning_closes)]
            if is_writing and start is None:
                is_opening = self.reasoning_opens.startswith(thought.lstrip())
                thought = "" if is_opening else _settled(thought, regex.escape(self.reasoning_closes))
            parsed.reasoning = thought.lstrip().removeprefix(self.reasoning_opens).strip()
        if start is not None:
            self._parse_rest(parsed, _without_gap(text[start:]) if start else text, schemas, progress)
        return parsed

    def _parse_rest(
        self, parsed: ParsedReply, text: str, schemas: Mapping[str, Json] | None, progress: Progress
    ) -> None:
        forms = self.forms if schemas is None or schemas else ()
        opening = "|".join(map(loosely, self.content_opens)) or "(?!)"
        closing = "|".join(loosely(mark).removeprefix(r"\s*") for mark in self.content_closes) or "(?!)"
        is_writing = progress == "writing"
        if is_writing and (found := regex.match(opening, text, partial=True)) and found.partial:
            return
        if found := regex.match(opening, text):
            text = text[found.end() :].lstrip("\n")
            forms = tuple(form for form in forms if form.opens.strip() or form.keys)  # A first word is now no name.
        beginning = "|".join(form.beginning for form in forms) or "(?!)"
        if is_writing:
            found = regex.search(f"{beginning}|{closing}", text)
            text = _settled(text[: found.start()] if found else text, f"{beginning}|{closing}")
            parsed.content = text.rstrip() if forms else text
            return

        def content(part: str) -> str:
            return regex.sub(rf"(?:{closing})(?:{opening})?", "", part)

        while found := regex.search(beginning, text):
            count = len(parsed.calls)
            end = self._read_calls(parsed, text, found.start(), schemas, progress == "ended")
            if len(parsed.calls) == count:
                break
            parsed.content += content(text[: found.start()]).rstrip()
            text = text[end:] if text[end:].strip() else ""
            if parsed.fault or self.forms[0].between is None:
                break
        parsed.content += content(text)

    def _read_calls(
        self, parsed: ParsedReply, text: str, start: int, schemas: Mapping[str, Json] | None, has_ended: bool
    ) -> int:
        """Add the run of calls at `start` to `parsed`, and return where it ends."""
        faults = []
        for form in self.forms:
            if not (found := regex.compile(loosely(form.opens)).match(text, start)):
                continue
            end = start
            try:
                while found:
                    call, end = read_call(form, text, found.end(), schemas, has_ended)
                    parsed.calls.append(call)
                    found = None
                    if form.between is not None:
                        ahead = "" if form.between.strip() else f"(?={loosely('{' if form.keys else form.head)})"
                        found = regex.compile(loosely(form.between) + ahead).match(text, end)
            except ValueError as error:
                if form.opens.strip() or end > start:  # with no mark before it, it may be ordinary JSON
                    faults.append(str(error))
                if end == start:
                    continue
                parsed.fault = faults[-1]
            closing = regex.compile(loosely(form.closes)).match(text, end)
            return closing.end() if closing else end
        parsed.fault = next(iter(faults), None)
        return start
