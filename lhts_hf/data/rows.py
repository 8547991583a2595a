"""Turn records from anywhere into clean rows: known column names, checked values, and one layout for chats."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from . import chats
from .columns import CHAT_COLUMNS, MASKS, TEMPERATURE, TOKEN_COLUMNS, Record, Row, Wanted, is_template_variable
from .report import Report, listing
from .values import as_integers, as_json, as_temperature, as_text

# Set on a chat that was made from an instruction and its answer, which a model without a template can train on too.
TEMPLATE_OPTIONAL = "template_optional"
# The key under which a stored chat's first message holds the whole row as JSON. See arrow.py.
WHOLE_ROW = "whole_row"
CONTENT = ("input_ids", "messages", "text", "prompt", "completion")

_whole_numbers = partial(as_integers, what="whole numbers from 0", allowed=range(2**31))
_token_ids = partial(_whole_numbers, what="token ids (whole numbers from 0)")
_CONVERTERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("text", "system", "context"), as_text),
    **dict.fromkeys(("question", "answer"), lambda value: as_text(json.dumps(value) if type(value) is bool else value)),
    **dict.fromkeys(("prompt", "completion"), chats.as_text_or_messages),
    **dict.fromkeys(("position_ids", "seq_lengths"), _whole_numbers),
    **dict.fromkeys(MASKS, partial(as_integers, what="zeros and ones", allowed=range(2))),
    "input_ids": _token_ids,
    "labels": partial(_token_ids, also=-100),
    "messages": chats.as_messages,
    "history": chats.as_history,
    "tools": chats.as_tools,
    "documents": chats.as_documents,
    "chat_template_kwargs": chats.as_settings,
    TEMPERATURE: as_temperature,
}


def clean_row(record: object, where: str, wanted: Wanted, report: Report) -> dict[str, Any]:
    """The clean row for a mapping of columns. A clean row gives itself."""
    if not hasattr(record, "items"):
        raise ValueError(f"{where}: Rows must be dicts such as {{'text': ...}}, not {type(record).__name__}.")
    given = {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
    for value in list(given.values()):
        if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].get(WHOLE_ROW):
            given = json.loads(value[0][WHOLE_ROW]) | {name: given[name] for name in given if name not in CONTENT}
    chosen = wanted.choose(list(given), where, report)
    row: dict[str, Any] = {}
    for column, name in chosen.items():
        try:
            row[column] = _CONVERTERS[column](given[name])
        except ValueError as error:
            raise ValueError(f"{where}: column {name!r} {error}. Columns found: {listing(given)}.") from None
    _join_turns(row)
    for column in CHAT_COLUMNS:
        if row.get(column) and not is_chat(row):
            report.note(f"ignoring {column!r} beside plain text. Write the prompt as a list of messages.", where)
        if not (row.get(column) and is_chat(row)):
            row.pop(column, None)
    if is_chat(row) and "question" not in chosen:
        row |= _template_variables({name: given[name] for name in given if name not in chosen.values()})
    if not empty_column(row):
        _check(row, where)
    return row


def clean_rows(records: Iterable[Record], wanted: Wanted, report: Report, keep_empty: bool = False) -> Iterator[Row]:
    """Yield rows that are all of one kind, counting in `report` those left out."""
    first = None
    for where, record in records:
        if not keep_empty and not record:
            report.skip("blank", where)
            continue
        if not keep_empty and isinstance(record, str):
            record = {wanted.text_column or "text": record}
        row = clean_row(record, where, wanted, report)
        if not (empty := empty_column(row)):
            columns = (column for column in (*CONTENT, *TOKEN_COLUMNS, TEMPERATURE) if column in row)
            shape = ", ".join(f"{column} ({type(row[column]).__name__})" for column in columns)
            first = first or (where, shape)
            if shape != first[1]:
                raise ValueError(
                    f"{where}: this row has {shape}, but {first[0]} has {first[1]}. "
                    "Rows with different columns cannot be mixed; make all of one kind."
                )
        elif not keep_empty:
            report.skip("blank" if empty == "text" else f"with an empty {empty}", where)
            continue
        report.kept += 1
        yield row


def is_chat(row: Row) -> bool:
    return any(isinstance(row.get(column), list) for column in ("messages", "prompt", "completion"))


def empty_column(row: Row) -> str | None:
    """Name the column whose emptiness makes a clean row useless. A text completion needs no prompt."""
    for column in CONTENT:
        if column in row and not (column == "prompt" and isinstance(row.get("completion"), str)):
            value = row[column]
            if not value or (isinstance(value, str) and value.isspace()):
                return column
    return None


def _join_turns(row: dict[str, Any]) -> None:
    """Replace the columns of an instruction layout, and ShareGPT's system prompt, by messages or a prompt."""
    system = row.pop("system", "")
    opening = [{"role": "system", "content": system}] if system.strip() else []
    if "question" in row:
        question = "\n\n".join(part for part in (row.pop("question"), row.pop("context", "")) if part.strip())
        turns = [*opening, *row.pop("history", []), {"role": "user", "content": question}]
        if (answer := row.pop("answer", None)) is None:
            row["prompt"] = question
        else:
            row["messages"] = [*turns, {"role": "assistant", "content": answer}] if question and answer.strip() else []
            row[TEMPLATE_OPTIONAL] = True
    elif row.get("messages") and row["messages"][:1] != opening:
        row["messages"] = opening + row["messages"]


def _template_variables(columns: Row) -> Row:
    """The other columns of a chat row. Its template may read any of them, such as `enable_thinking`."""
    variables = {}
    for name, value in columns.items():
        if is_template_variable(name) and value is not None and value != "":
            truth = {"true": True, "false": False}.get(value.lower()) if isinstance(value, str) else None
            with suppress(ValueError):  # a template can do nothing with bytes or pictures
                variables[name] = as_json(value) if truth is None else truth
    return variables


def _check(row: Row, where: str) -> None:
    if TEMPERATURE in row and row[TEMPERATURE] is None:
        raise ValueError(f"{where}: {TEMPERATURE} is empty. Give every row a value, or remove the column.")
    for column in ("labels", *MASKS):
        if row.get(column) and len(row[column]) != len(row["input_ids"]):
            raise ValueError(
                f"{where}: {len(row[column])} {column} for {len(row['input_ids'])} input_ids. Give one for each token."
            )
