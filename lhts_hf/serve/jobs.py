"""A request, as it passes between the event loop and the thread that decodes it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from .settings import Settings


class Update(NamedTuple):
    """More text of one reply. Its last update has a `finish_reason`, and all of its tokens."""

    choice: int
    text: str
    finish_reason: str | None = None
    tokens: tuple[int, ...] = ()


@dataclass(eq=False)
class Job:
    """`copies` replies to each prompt. Make it in the event loop that will read its updates."""

    prompts: list[list[int]]
    settings: Settings
    copies: int = 1
    is_chat: bool = False
    cancelled: bool = False
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _events: asyncio.Queue[Update | Exception | None] = field(default_factory=asyncio.Queue)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.copies

    @property
    def rows(self) -> int:
        """The most rows that the model runs for it at once."""
        return self.choices * max(1, self.settings.num_particles)

    def send(self, event: Update | Exception | None) -> None:
        """Hand an event to the reader, from any thread."""
        with suppress(RuntimeError):  # the loop has closed, so nobody reads
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def cancel(self, error: Exception | None = None) -> None:
        """Stop the work at its next token. The updates end, with `error` if one is given."""
        self.cancelled = True
        self.send(error)

    async def updates(self) -> AsyncIterator[Update]:
        """The updates of all replies, as they come. A reader that stops early cancels the job."""
        unfinished = self.choices
        try:
            while unfinished and (event := await self._events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finish_reason is not None
                yield event
        finally:
            self.cancelled = True
