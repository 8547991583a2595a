"""A request's text, ids or messages as a `Prompt`, by way of `LLM.tokenize`. A prompt is never cut to fit."""

from typing import NamedTuple

from ..data.chats import as_messages, as_tools
from ..data.report import Report
from ..data.templates import Chat
from ..data.values import from_cell
from ..files import Json
from ..inference.llm import LLM
from ..inference.replies import Prompt

_WHERE = "The request"


class Asked(NamedTuple):
    prompt: Prompt
    tokens: list[int]  # as the client counts them: without a start token that only we add
    text: str | None = None  # if it was given as plain text


def text_prompt(llm: LLM, given: str | list[int]) -> Asked:
    backend = llm.backend
    start = [] if backend.start_token_id is None else [backend.start_token_id]
    if isinstance(given, list):
        tokens = given if given[:1] == start else start + given
        return Asked(Prompt(tokens or backend.empty_prompt, where=_WHERE), given)
    prompt = llm.tokenize({"prompt": given}, _WHERE, Report())
    return Asked(prompt, _counted(llm, prompt, given) if given else [], given)


def _counted(llm: LLM, prompt: Prompt, text: str) -> list[int]:
    start = llm.backend.start_token_id
    is_added = start is not None and not text.startswith(str(llm.tokenizer.convert_ids_to_tokens(start)))
    return prompt.tokens[1:] if is_added else prompt.tokens


def _for_template(message: Json) -> Json:
    """OpenAI's message as chat templates know it. Clients send back replies with empty fields, which are dropped."""
    kept = {key: value for key, value in message.items() if value not in (None, []) and key != "parsed"}
    role = "system" if message["role"] == "developer" else message["role"]
    if "tool_calls" in kept:
        kept.setdefault("content", "")
        for call in kept["tool_calls"]:
            arguments = from_cell(call["function"]["arguments"], "JSON in a tool call") or {}
            call["function"] = {"name": call["function"]["name"], "arguments": arguments}
    return {**kept, "role": role}


def template_reads(llm: LLM, variables: Json) -> bool:
    report = Report()
    Chat(llm.tokenizer, {"chat_template_kwargs": variables}, _WHERE, report)
    return not report.notes


def chat_prompt(llm: LLM, messages: list[Json], variables: Json, offered: Json) -> tuple[Asked, list[str]]:
    """The prompt for the next reply, and remarks on anything that the template leaves out.

    Args:
        variables: for the template. One that it does not read is refused.
        offered: more of them, such as `tools`, which clients send to any model. One that it does not read is a remark.
    """
    if not llm.tokenizer.chat_template:
        raise ValueError("This model has no chat template. Send plain text to /v1/completions, or serve a chat model.")
    report = Report()
    chat = Chat(llm.tokenizer, {"chat_template_kwargs": variables}, _WHERE, report)
    if report.notes:
        raise ValueError(f"{_WHERE} cannot be met: {' '.join(report.notes)} Remove that, or serve another model.")
    try:
        turns = as_messages([_for_template(message) for message in messages])
    except ValueError as error:
        raise ValueError(f"`messages` {error}.") from None
    row: Json = {"prompt": turns, "chat_template_kwargs": variables | offered}
    if "tools" in offered:
        row["tools"] = as_tools(row["chat_template_kwargs"].pop("tools"))
    prompt = llm.tokenize(row, _WHERE, report)
    opening = chat.render([{"role": "user", "content": "a"}], add_generation_prompt=True)
    remarks = [note[0].upper() + note[1:] for note in report.notes if "'tool_call_id'" not in note]
    return Asked(prompt, _counted(llm, prompt, opening)), remarks
