"""A request's text or messages as token ids. A prompt is never cut to fit."""

from transformers import PreTrainedTokenizerBase

from ..data.chats import as_messages, as_tools
from ..data.report import Report
from ..data.templates import Chat
from ..data.values import from_cell
from ..files import Json

_WHERE = "The request"


def text_prompt(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _for_template(message: Json) -> Json:
    """OpenAI's message as chat templates know it. Clients send back replies with empty fields, which are dropped."""
    kept = {key: value for key, value in message.items() if value not in (None, [])}
    role = "system" if message["role"] == "developer" else message["role"]
    if "tool_calls" in kept:
        kept.setdefault("content", "")
        for call in kept["tool_calls"]:
            call["function"]["arguments"] = from_cell(call["function"]["arguments"], "JSON in a tool call") or {}
    return {**kept, "role": role}


def chat_prompt(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Json],
    tools: list[Json] | None = None,
    variables: Json | None = None,
) -> tuple[list[int], list[str]]:
    """The prompt for the next reply, and remarks on anything in the messages that the template leaves out."""
    if not tokenizer.chat_template:
        raise ValueError("This model has no chat template. Send plain text to /v1/completions, or serve a chat model.")
    try:
        turns = as_messages([_for_template(message) for message in messages])
    except ValueError as error:
        raise ValueError(f"`messages` {error}.") from None
    report = Report()
    row = {"chat_template_kwargs": variables or {}, **({"tools": as_tools(tools)} if tools else {})}
    chat = Chat(tokenizer, row, _WHERE, report)
    if report.notes:
        raise ValueError(f"{_WHERE} cannot be met: {' '.join(report.notes)} Remove that, or serve another model.")
    text = chat.render(turns, add_generation_prompt=True)
    chat.report_unused(turns, text)
    return text_prompt(tokenizer, text), [note[0].upper() + note[1:] for note in report.notes]
