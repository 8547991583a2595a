"""The bodies of OpenAI's responses, whole or as a stream of chunks."""

import time
import uuid
from collections.abc import AsyncIterator

from ..files import Json
from .jobs import Job, Update


class Answer:
    """The response to one job. Its key `lhts` says what the request was decoded with, and holds any warnings."""

    def __init__(self, job: Job, model_name: str, remarks: list[str]) -> None:
        self.job = job
        prefix = "chatcmpl" if job.is_chat else "cmpl"
        chat_kind = "chat.completion.chunk" if job.settings.stream else "chat.completion"
        self.heading = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": chat_kind if job.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        names = ["long_horizon_temperature", "num_particles"]
        names += ["length_policy", "neutral_repeats"] if job.settings.num_particles else []
        self.details = {"lhts": {**{name: getattr(job.settings, name) for name in names}, "warnings": remarks}}

    def _choice(self, update: Update, **message: str) -> Json:
        key = "delta" if self.job.settings.stream else "message"
        content = {key: {**message, "content": update.text}} if self.job.is_chat else {"text": update.text}
        return {"index": update.choice, **content, "logprobs": None, "finish_reason": update.finish_reason}

    def _usage(self, written: int) -> Json:
        read = sum(map(len, self.job.prompts))
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def whole(self) -> Json:
        replies = sorted([update async for update in self.job.updates()])  # with no stream, each has one update
        choices = [self._choice(reply, role="assistant") for reply in replies]
        usage = self._usage(sum(len(reply.tokens) for reply in replies))
        return {**self.heading, "choices": choices, "usage": usage, **self.details}

    async def chunks(self, with_usage: bool) -> AsyncIterator[Json]:
        heading = {**self.heading, **({"usage": None} if with_usage else {})}
        for choice in range(self.job.choices):
            yield {**heading, "choices": [self._choice(Update(choice, ""), role="assistant")], **self.details}
        written = 0
        async for update in self.job.updates():
            written += len(update.tokens)
            yield {**heading, "choices": [self._choice(update)]}
        if with_usage:
            yield {**heading, "choices": [], "usage": self._usage(written)}
