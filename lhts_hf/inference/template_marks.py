"""Read a model's marks off its chat template, by rendering made-up turns and looking at the text around their parts."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import cast
from weakref import WeakKeyDictionary, proxy

import regex
from transformers import PreTrainedTokenizerBase

from ..files import Json
from .calls import ATOM, NAME, TAG, WORD, Around, Call, CallForm, PairMarks, read_value
from .marks import ReplyMarks

# The made-up parts. No template holds these words.
_QUESTION, THOUGHT, _CONTENT, _TEXT, _NUMBER = "lhtsquestion", "lhtsthought", "lhtscontent", "lhtstext", 918273
FUNCTIONS = ("lhtsfirst", "lhtssecond")
_KEYS = ("lhtskeya", "lhtskeyb")
_IDS = ("lhtsid001", "lhtsid002")
_AWKWARD = f"{_TEXT}\\ \"<&'\n{_TEXT}"
_THINKING = ("enable_thinking", "thinking")  # the variables by which templates switch reasoning on
_BARE_JSON = CallForm("", f'{{"name": "{NAME}", "arguments": ', keys=("name", "arguments"), brace="}")


def _as_json(calls: Sequence[Call]) -> list[str]:
    return [json.dumps(call._asdict(), ensure_ascii=False) for call in calls]


def _as_python(calls: Sequence[Call]) -> str:
    each = [f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})" for name, given in calls]
    return f"<|tool_call_start|>[{', '.join(each)}]<|tool_call_end|>"


# Some templates expect calls as part of the content. Such a model's form is known by a tag or a phrase of its own.
_KNOWN_WRITERS: dict[str, Callable[[Sequence[Call]], str]] = {
    "<|tool_call_start|>": _as_python,
    "<|tool_list_start|>": _as_python,
    "List of tools: [": _as_python,
    "<|tool_call|>": lambda calls: f"<|tool_call|>[{', '.join(_as_json(calls))}]",
    "<tool_call>": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _as_json(calls)),
}


def _shared(text: str, *others: str) -> str:
    """Return the longest beginning of `text` that all `others` have too, apart from white space."""
    end = 0
    for own, *rest in zip(ATOM.finditer(text), *map(ATOM.findall, others), strict=False):
        if any(atom != own[0] for atom in rest):
            break
        end = own.end()
    return text[:end]


def _beyond(text: str, *others: str) -> str:
    return text[len(_shared(text, *others)) :]


def _between(text: str, before: str, after: str) -> str:
    """Return the text from `before` to the next `after`. An empty `after` stands for the end."""
    start = text.index(before) + len(before)
    return text[start : text.index(after, start) if after else None]


def _with_holes(mark: str) -> str:
    """Replace the made-up names and ids in a mark, and a call's number."""
    mark = regex.sub("|".join(FUNCTIONS), NAME, mark)
    return regex.sub(rf'{"|".join(_IDS)}|(?<=[:"])\d+\b', WORD, mark)


def turn(calls: Sequence[Call] = (), content: str = "", reasoning: str = "") -> Json:
    """Return an assistant's message as chat templates take it."""
    message: Json = {"role": "assistant", "content": content}
    if reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if calls:
        pairs = zip(_IDS, calls, strict=False)
        message["tool_calls"] = [{"id": own, "type": "function", "function": call._asdict()} for own, call in pairs]
    return message


def tools_with(types: dict[str, str]) -> list[Json]:
    """Return the made-up functions, with parameters of these types."""
    properties: Json = {key: {"type": kind, "description": "a"} for key, kind in types.items()}
    for schema in properties.values():
        if schema["type"] == "object":  # as pydantic describes a dict. Command R+'s template needs the key.
            schema["additionalProperties"] = True
    parameters = {"type": "object", "properties": properties, "required": [], "additionalProperties": False}
    functions = [{"name": name, "description": "a", "parameters": parameters} for name in FUNCTIONS]
    return [{"type": "function", "function": function} for function in functions]


class TemplateProbe:
    """Renders made-up turns through a tokenizer's chat template. Get it from `probe_of`.

    Attributes:
        write_calls: If the template does not write calls itself, the function that writes them for the content.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.template = tokenizer.chat_template
        self._source = str(self.template or "")
        self._tools = tools_with(dict.fromkeys(_KEYS, "string"))
        self._thinking = [name for name in _THINKING if regex.search(rf"(?<![.'\"])\b{name}\b", self._source)]
        self.write_calls: Callable[[Sequence[Call]], str] | None = None
        self._takes_json_text = False
        self.takes_tools = regex.search(r"\btools\b", self._source) is not None
        one_call = [turn([Call(FUNCTIONS[0], {})])]
        if self._source and not self._attempt(one_call):  # A few templates want arguments as OpenAI's API has them.
            self._takes_json_text = True
            self._takes_json_text = bool(self._attempt(one_call))
        if self._source and FUNCTIONS[0] not in self._attempt(one_call, FUNCTIONS[0]):
            known = "\n".join([*tokenizer.get_added_vocab(), self._source])
            self.write_calls = next((write for sign, write in _KNOWN_WRITERS.items() if sign in known), None)

    def for_template(self, message: Json) -> Json:
        """Return an assistant's message in a shape that the template writes whole."""
        if not message.get("tool_calls"):
            return message
        if self.write_calls:
            written = self.write_calls([Call(**call["function"]) for call in message["tool_calls"]])
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return {**others, "content": "\n".join(filter(None, [message.get("content"), written]))}
        if self._takes_json_text:
            message = deepcopy(message)
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message

    @cached_property
    def takes_content_and_reasoning(self) -> bool:
        """Whether a message with calls may have both. gpt-oss's template raises an error for that."""
        return bool(self._attempt([turn([Call(FUNCTIONS[0], {})], _CONTENT, THOUGHT)]))

    def render(self, turns: Sequence[Json], tools: list[Json] | None = None, thinks: bool | None = True) -> str:
        """Return the text after a user's question. Unless an assistant's turn is last, a reply's header ends it."""
        messages = [{"role": "user", "content": _QUESTION}, *map(self.for_template, turns)]
        options: Json = {} if thinks is None else dict.fromkeys(self._thinking, thinks)
        options["add_generation_prompt"] = messages[-1]["role"] != "assistant"
        options["tools"] = tools or self._tools
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"it raises an error ({' '.join(str(error).split())[:200]})") from None
        return str(text).rpartition(_QUESTION)[2]

    def _attempt(self, turns: Sequence[Json], on_error: str = "", thinks: bool | None = True) -> str:
        with suppress(ValueError):
            return self.render(turns, thinks=thinks)
        return on_error

    @cached_property
    def prompts(self) -> list[str]:
        """The text between a question and its reply, with reasoning switched on, off and left as it is."""
        first, *others = [self._attempt([], thinks=thinks) for thinks in (True, False, None)]
        return [first, *(other for other in others if _shared(first, other))]  # a switch may also change the question

    def written(self, message: Json, tools: list[Json] | None = None) -> tuple[str, str]:
        """Return a rendered turn in two parts: what a prompt holds of it, and what the model writes before it ends."""
        text = self._without_next_prompt(self.render([message], tools))
        last = max(text.rfind(part) for part in (THOUGHT, message["content"] or THOUGHT, *FUNCTIONS))
        if self._end and (place := text.find(self._end, max(last, 0))) >= 0:
            text = text[:place]
        elif self._end:  # a turn with calls may have an end token of its own
            text = regex.sub(rf"(?:{TAG})\s*\Z", "", text)
        prompt = _shared(text, self.prompts[0])
        return prompt, text[len(prompt) :]

    def _without_next_prompt(self, text: str) -> str:
        """Some templates open a further reply whether they are asked to or not."""
        return text.removesuffix(self.prompts[0]) if ATOM.search(self.prompts[0]) else text

    @cached_property
    def _end(self) -> str:
        """The token that ends a turn with content."""
        ending = self._without_next_prompt(self._attempt([turn(content=_CONTENT)])).partition(_CONTENT)[2]
        own = str(self._tokenizer.eos_token or "")
        return own if own and own in ending else [ending.strip(), *regex.findall(TAG, ending)][-1]

    @cached_property
    def marks(self) -> ReplyMarks:
        if not self._source:
            return ReplyMarks()
        marks = self._known_reasoning()
        with suppress(ValueError):
            marks = self._with_reasoning(marks)
        with suppress(ValueError):
            text = self._after_reasoning(marks, turn(content=_CONTENT, reasoning=THOUGHT))
            before, after = text.split(_CONTENT)
            opens, closes = (mark.strip() if regex.search(TAG, mark) else "" for mark in (before, after))
            if before.endswith("\n"):  # Functionary names the recipient on a line of its own.
                opens = before.strip()
            marks = replace(marks, content_opens=(opens,) * bool(opens), content_closes=(closes,) * bool(closes))
        try:
            form = self._call_form(marks)
            return _with_variants(marks, form, *self._form_after_content(marks, form))
        except ValueError as error:
            fault = str(error) if str(error).startswith("it ") else "it does not write a call's name and arguments"
            return replace(marks, fault=fault) if self.takes_tools else replace(marks, forms=(_BARE_JSON,))

    def _known_reasoning(self) -> ReplyMarks:
        """Return the marks for a template that drops reasoning from the turns that it writes."""
        for opens, closes in (("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")):
            if closes in self._source:
                return ReplyMarks(opens, closes, can_reason=True)
        return ReplyMarks(can_reason="think>" in self._source)

    def _with_reasoning(self, marks: ReplyMarks) -> ReplyMarks:
        with_content = self._attempt([turn(content=_CONTENT, reasoning=THOUGHT)])
        with_call = self._attempt([turn([Call(FUNCTIONS[0], {})], reasoning=THOUGHT)])
        texts = [text for text in (with_content, with_call) if THOUGHT in text]
        if not texts:
            return marks
        before = texts[0].partition(THOUGHT)[0]
        opens = _beyond(before, *self.prompts).strip()
        only_in_prompt = _beyond(self.prompts[0], before).strip()
        if not (opens or _shared(only_in_prompt, texts[0].partition(THOUGHT)[2])):  # else it closes empty reasoning
            opens = only_in_prompt
        opens = opens or ["", *regex.findall(TAG, before)][-1]  # every prompt opens the reasoning
        after = [regex.split(f"{_CONTENT}|{FUNCTIONS[0]}", text.partition(THOUGHT)[2])[0].strip() for text in texts]
        closes = _shared(*after) if after[1:] else regex.split(rf"(?<={TAG})", after[0])[0]
        plain = _beyond(self._attempt([turn(content=_CONTENT)]).partition(_CONTENT)[0], *self.prompts).strip()
        if plain and after[0] != plain and after[0].endswith(plain):  # the content has an opening mark of its own
            closes = after[0].removesuffix(plain).strip()
        closes_any_message = before.rstrip().removesuffix(opens).rstrip().endswith(closes)
        return ReplyMarks(opens, closes, True, closes_any_message) if opens and closes else marks

    def _after_reasoning(self, marks: ReplyMarks, message: Json) -> str:
        prompt, text = self.written(message)
        place = (prompt + text).find(marks.reasoning_closes, (prompt + text).find(THOUGHT) + 1)
        is_closed = place >= 0 and (THOUGHT in text or place + len(marks.reasoning_closes) > len(prompt))
        return (prompt + text)[place + len(marks.reasoning_closes) :] if is_closed else text

    def _form_after_content(self, marks: ReplyMarks, form: CallForm) -> list[CallForm]:
        """Return the form of calls that follow content, if the prompt holds the mark that opens a first call."""
        if form.opens.strip() or form.keys:
            return []
        text = self._after_reasoning(marks, turn([Call(FUNCTIONS[0], {})], _CONTENT))
        opens = _between(text, _CONTENT, FUNCTIONS[0]) if _CONTENT in text else ""
        return [replace(form, opens=opens)] if opens.strip() else []

    def _call_form(self, marks: ReplyMarks) -> CallForm:
        def text_of(*arguments: Json) -> str:
            calls = [Call(name, own) for name, own in zip(FUNCTIONS, arguments, strict=False)]
            return self._after_reasoning(marks, turn(calls, reasoning=THOUGHT))

        given = {_KEYS[0]: _TEXT}
        one = text_of(given)
        name_at = one.index(FUNCTIONS[0])
        if self._end and self._end in one[:name_at]:
            raise ValueError("it writes a call as a turn of its own, after the token that ends a reply")
        two = ""
        with suppress(ValueError):  # the template may allow only one call
            two = text_of(given, given)

        objects = []  # the start, end and value of each JSON object
        for brace in regex.finditer(r'\{(?=\s*")', one):
            with suppress(ValueError):
                value, end = read_value(one, brace.start())
                objects.append((brace.start(), end, value))
        own = next(((start, end) for start, end, value in objects if value == given), None)
        start, pairs, keys, brace = name_at, None, None, ""
        if own is None:
            pairs, head_end, end = _pair_marks(text_of)
        else:
            head_end, end = own
            for place, stop, value in objects:
                if FUNCTIONS[0] in value.values() and given in value.values():
                    name_key, arguments_key = (list(value)[[*value.values()].index(v)] for v in (FUNCTIONS[0], given))
                    if place < name_at:
                        start, keys, brace, end = place, (name_key, arguments_key), one[end:stop], stop
        opens = one[:start].removeprefix("".join(marks.content_opens))  # the content is empty
        head, last = one[start:head_end], one[end:]
        tail, between = last, None
        if FUNCTIONS[1] in two:
            second = two.index(FUNCTIONS[1]) - (name_at - start)
            middle = two[end:second]
            tail = _shared(last, middle)
            between = _with_holes(_beyond(middle, last))
        opens, head, tail, closes, brace = map(_with_holes, (opens, head, tail, last[len(tail) :], brace))
        return CallForm(opens, head, tail, between, closes, pairs, keys, brace)


def _pair_marks(text_of: Callable[[Json], str]) -> tuple[PairMarks, int, int]:
    """Return the marks of arguments, and where the head and the arguments end in a call with one string."""
    first, second = _KEYS

    def around(value: object, spelled: str) -> tuple[Around, str]:
        text = text_of({first: value, second: value})
        to_next = _between(text, spelled, second)
        after = _shared(to_next, text[text.rindex(spelled) + len(spelled) :])
        return Around(_between(text, first, spelled), after), to_next[len(after) :]

    plain, to_next = around(_TEXT, _TEXT)
    literal, _ = around(_NUMBER, str(_NUMBER))
    literal = literal._replace(before=regex.sub(r"\b(?:number|integer)\b", WORD, literal.before))
    texts = []
    if _AWKWARD in text_of({first: _AWKWARD}):
        texts = list(dict.fromkeys([around(_AWKWARD, _AWKWARD)[0], plain]))
    is_quoted = plain.before == literal.before + plain.after and regex.fullmatch(TAG, plain.after)
    one = text_of({first: _TEXT})
    name_end = one.rindex(FUNCTIONS[0], 0, one.index(first)) + len(FUNCTIONS[0])
    to_first = one[name_end : one.index(first)]
    head = _shared(to_first, text_of({})[name_end:])
    swapped = text_of({second: _TEXT, first: _TEXT})
    is_sorted = swapped.index(first) < swapped.index(second)
    is_python = "True" in text_of({first: [True], second: {first: True}})
    quote = plain.after if is_quoted else ""
    pairs = PairMarks(to_first[len(head) :], to_next, tuple(texts), literal, quote, is_sorted, is_python)
    return pairs, name_end + len(head), one.index(_TEXT) + len(_TEXT) + len(plain.after)


def _with_variants(marks: ReplyMarks, form: CallForm, *others: CallForm) -> ReplyMarks:
    """Add the template's forms of calls, and the known ways in which its models depart from it."""
    forms = [form, *others]
    own_id = rf'\[CALL_ID\]{WORD}|, "id": "{WORD}"'  # Mistral's models may leave out the id
    forms.append(replace(form, head=regex.sub(own_id, "", form.head), brace=regex.sub(own_id, "", form.brace)))
    if form.keys and form.opens.strip():  # small models may leave out the tags around a JSON call
        forms.append(_BARE_JSON)
    if form.opens.strip() == "to=functions.":  # gpt-oss names the function before or after the channel
        for kind in (" <|constrain|>json", " json", ""):
            forms.append(replace(form, head=f"{NAME}<|channel|>commentary{kind}<|message|>"))
            forms.append(replace(form, opens="<|channel|>commentary to=functions.", head=f"{NAME}{kind}<|message|>"))
        opens = (*marks.content_opens, "<|channel|>commentary<|message|>")  # before a remark that announces a call
        marks = replace(marks, content_opens=opens, content_closes=(*marks.content_closes, marks.reasoning_closes))
    return replace(marks, forms=tuple(dict.fromkeys(forms)))


_PROBES: WeakKeyDictionary[PreTrainedTokenizerBase, TemplateProbe] = WeakKeyDictionary()


def probe_of(tokenizer: PreTrainedTokenizerBase) -> TemplateProbe:
    """Return the probe of a tokenizer, which is kept while its chat template stays the same."""
    probe = _PROBES.get(tokenizer)
    if probe is None or probe.template != tokenizer.chat_template:
        probe = _PROBES[tokenizer] = TemplateProbe(cast("PreTrainedTokenizerBase", proxy(tokenizer)))
    return probe


def marks_of(tokenizer: PreTrainedTokenizerBase) -> ReplyMarks:
    """Return the marks of a tokenizer's model. They are the same for every engine, since only its template is read."""
    return probe_of(tokenizer).marks
