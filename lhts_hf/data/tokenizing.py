"""Rows of any kind to rows of token ids, ready for training or for use as prompts."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..lm.prefix import check_context
from ..lm.temperatures import as_temperatures

logger = logging.getLogger(__name__)

IGNORED = -100
TEMPERATURE = "long_horizon_temperature"
Row = Mapping[str, Any]

WHOLE, SPLIT, CONTINUED, CUT_PROMPT, CUT_COMPLETION, SKIPPED = range(6)
_OUTCOMES = {
    SPLIT: "were longer than `max_length` and were split into windows",
    CUT_PROMPT: "had the start of their prompt truncated to fit `max_length`",
    CUT_COMPLETION: "had their completion truncated to fit `max_length`",
    SKIPPED: "had nothing to train on and were skipped",
}


def report_outcomes(counts: Counter[int]) -> None:
    """Log how many rows were split, truncated or skipped."""
    for outcome, what in _OUTCOMES.items():
        if counts[outcome]:
            logger.warning("%d of %d rows %s.", counts[outcome], counts.total() - counts[CONTINUED], what)


def kind_of(row: Row) -> str:
    """Which columns a row is read from: input_ids, messages, completion (with prompt), prompt or text."""
    if "text" in row and "prompt" in row and not {"input_ids", "messages", "completion"} & set(row):
        raise ValueError("The data has both `text` and `prompt` columns. Remove the one that should not be used.")
    for name in ("input_ids", "messages", "completion", "prompt", "text"):
        if name in row and (name != "completion" or "prompt" in row):
            return name
    raise ValueError(
        "Rows need `text`, `prompt` (with or without `completion`), `messages` or `input_ids`. "
        f"Columns found: {', '.join(map(repr, row))}. Rename the column to use."
    )


def is_prompt_only(row: Row) -> bool:
    kind = kind_of(row)
    return kind == "prompt" or (kind == "messages" and not _ends_with_reply(row["messages"]))


def _ends_with_reply(messages: Any) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _as_messages(value: Any, role: str) -> list[Any]:
    return [{"role": role, "content": value}] if isinstance(value, str) else list(value)


@dataclass
class RowTokenizer:
    """Makes rows that begin with the start token and hold at most `max_length` tokens.

    With `prompt_length` set, only prompts are made, and a row that has no prompt gives that many of its first tokens.
    """

    tokenizer: Any
    start_token_id: int
    end_token_ids: list[int]
    vocabulary_size: int
    max_length: int
    prompt_length: int | None = None
    strict_limit: int | None = (
        None  # ready-made `input_ids` longer than this are an error, and are otherwise kept whole
    )
    split_input_ids: bool = True

    def __call__(self, row: Row) -> Iterator[dict[str, Any]]:
        prompt, completion = self._parts(row)
        if wrong := [token for token in prompt + completion if not 0 <= token < self.vocabulary_size]:
            raise ValueError(
                f"Token id {wrong[0]} is outside the model's {self.vocabulary_size} tokens. Use the model's own "
                "tokenizer, or resize the embeddings."
            )
        extra = {}
        if TEMPERATURE in row:
            extra[TEMPERATURE] = float(as_temperatures(row[TEMPERATURE], TEMPERATURE, 1))
        if self.prompt_length is not None:
            pieces = self._prompts(row, prompt, completion)
        elif kind_of(row) in ("text", "input_ids"):
            pieces = self._windows(row, prompt + completion)
        else:
            pieces = self._pairs(prompt, completion)
        for ids, labels, outcome in pieces:
            if self.prompt_length is None and all(label == IGNORED for label in labels):
                if outcome == CONTINUED:
                    continue
                outcome = SKIPPED
            yield {"input_ids": [self.start_token_id, *ids], "labels": [IGNORED, *labels], "outcome": outcome, **extra}

    def _encode(self, text: Any) -> list[int]:
        if not isinstance(text, str):
            raise ValueError(f"Expected text, but a row holds {type(text).__name__} {str(text)[:40]!r}. Fix that row.")
        return list(self._tokenizer()(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("Rows of text need a tokenizer. Pass it as `processing_class=`, or give `input_ids`.")
        return self.tokenizer

    def _chat(self, messages: list[Any], add_generation_prompt: bool) -> list[int]:
        if not self._tokenizer().chat_template:
            raise ValueError("Chat rows need a tokenizer with a chat template. Use a chat model, or give plain text.")
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt}
        return self._encode(self.tokenizer.apply_chat_template(messages, **options))

    def _parts(self, row: Row) -> tuple[list[int], list[int]]:
        """The prompt and the completion, without the start token."""
        kind = kind_of(row)
        if kind == "input_ids":
            ids, labels = self._given_ids(row)
            begin = next((i for i, label in enumerate(labels) if label != IGNORED), len(ids))
            return ids[:begin], ids[begin:]
        prompt, reply = ("", row["text"] or "") if kind == "text" else (row.get("prompt"), row.get("completion"))
        if kind == "messages":
            messages = list(row["messages"] or [])
            prompt, reply = (messages[:-1], messages[-1:]) if _ends_with_reply(messages) else (messages, None)
        if isinstance(prompt, list) or isinstance(reply, list):
            if not prompt:
                raise ValueError("A chat row has no message before the reply. Add one, or remove the row.")
            turns = _as_messages(prompt, "user")
            lead = self._chat(turns, True)
            whole = self._chat(turns + _as_messages(reply, "assistant"), False) if reply else lead
        else:
            lead = self._encode(prompt)
            whole = self._encode(f"{prompt}{reply}" if isinstance(reply, str) else reply) if reply else lead
        begin = int(whole[:1] == [self.start_token_id])
        shared = next((i for i, (a, b) in enumerate(zip(lead, whole, strict=False)) if a != b), len(lead))
        split = max(begin, shared)  # a token that spans the boundary is the completion's
        completion = whole[split:]
        if kind != "text":  # drop what a template writes after the end of the reply
            end = next((i for i, token in enumerate(completion) if token in self.end_token_ids), len(completion))
            completion = completion[: end + 1]
        if completion and completion[-1] not in self.end_token_ids:
            completion += self.end_token_ids[:1]
        return whole[begin:split], completion

    def _given_ids(self, row: Row) -> tuple[list[int], list[int]]:
        """A tokenized row without its padding and its start token."""
        ids = list(row["input_ids"] or [])
        labels = ids if row.get("labels") is None else list(row["labels"])
        if len(labels) != len(ids) or any(
            label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)
        ):
            raise ValueError("`labels` must equal `input_ids`, unshifted, with -100 where a token is not trained.")
        positions = row.get("position_ids")
        if len(row.get("seq_lengths") or []) > 1 or (positions and list(positions) != list(range(len(ids)))):
            raise ValueError("Packed rows are not supported, as each sequence needs its own prefix. Turn packing off.")
        for name in ("completion_mask", "assistant_masks"):
            if row.get(name) is not None:
                labels = [label if keep else IGNORED for label, keep in zip(labels, row[name], strict=True)]
        if (mask := row.get("attention_mask")) is not None:
            ids, labels = ([value for value, keep in zip(part, mask, strict=True) if keep] for part in (ids, labels))
        begin = int(ids[:1] == [self.start_token_id])
        return ids[begin:], labels[begin:]

    def _prompts(
        self, row: Row, prompt: list[int], completion: list[int]
    ) -> Iterator[tuple[list[int], list[int], int]]:
        if not prompt and kind_of(row) in ("text", "input_ids"):
            if completion and completion[-1] in self.end_token_ids:
                completion = completion[:-1]
            prompt = completion[: self.prompt_length]
        kept = prompt[max(0, len(prompt) + 1 - self.max_length) :]
        yield kept, [IGNORED] * len(kept), WHOLE if len(kept) == len(prompt) else CUT_PROMPT

    def _windows(self, row: Row, ids: list[int]) -> Iterator[tuple[list[int], list[int], int]]:
        labels, size = ids, self.max_length - 1
        if kind_of(row) == "input_ids":
            labels = self._given_ids(row)[1]
            if not self.split_input_ids:
                check_context(len(ids) + 1, self.strict_limit, "Set `max_length` to split long rows into windows.")
                size = max(size, len(ids))
        yield ids[:size], labels[:size], WHOLE if len(ids) <= size else SPLIT
        for begin in range(size, len(ids), size):
            yield ids[begin : begin + size], labels[begin : begin + size], CONTINUED

    def _pairs(self, prompt: list[int], completion: list[int]) -> Iterator[tuple[list[int], list[int], int]]:
        """One row. If both parts are long, each gets half of the room."""
        room = self.max_length - 1
        kept = completion[: max(room - len(prompt), (room + 1) // 2)]
        lead = prompt[max(0, len(prompt) + len(kept) - room) :]
        outcome = CUT_COMPLETION if len(kept) < len(completion) else CUT_PROMPT if len(lead) < len(prompt) else WHOLE
        yield lead + kept, [IGNORED] * len(lead) + kept, outcome
