"""The queue of requests, its limits, and the threads that decode it in batches."""

import threading
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from ..lm.generate_particles import check_room
from ..model import LHTSForCausalLM
from .jobs import Job
from .replies import decode_jobs

WORKERS = 2  # so that one long batch does not hold up everything that comes after it
DEFAULT_MAX_LENGTH = 8192
_GATHER_SECONDS = 0.02  # a free worker waits this long for the rest of a burst of requests
_BATCH_TOKENS = 32_768  # rows times length, past which a batch takes in no further job. This bounds its cache.


class TooLongError(ValueError):
    """A prompt and its reply are over the limit."""


class QueueFullError(Exception):
    """Too many requests are waiting."""


@dataclass(frozen=True)
class Limits:
    max_length: int | None = None  # tokens of a prompt and its reply. By default what the context holds, up to 8,192.
    max_rows: int = 64  # of one request, and of one batch
    max_queue: int = 64


class Scheduler:
    """Decodes jobs while it is open as a context manager."""

    def __init__(self, model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase, limits: Limits) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.limits = limits
        context = model.config.context_length
        if context and (limits.max_length or 0) >= context:
            raise ValueError(
                f"This model holds {context - 1} tokens beside the temperature prefix. Lower --max_length."
            )
        self.max_length = limits.max_length or min(DEFAULT_MAX_LENGTH, context - 1 if context else DEFAULT_MAX_LENGTH)
        check_room(model.reference(), WORKERS, limits.max_rows)  # this also loads p, before any thread needs it
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(WORKERS)]

    def __enter__(self) -> "Scheduler":
        for worker in self._workers:
            worker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._closed = True
            for job in self._waiting + self._running:
                job.cancel(RuntimeError("The server is shutting down."))
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def load(self) -> dict[str, int]:
        """How many jobs are in a batch that is being decoded, and how many wait."""
        with self._changed:
            return {"running": len(self._running), "waiting": sum(not job.cancelled for job in self._waiting)}

    def room_after(self, prompts: list[list[int]]) -> int:
        """How many tokens a reply to the longest of `prompts` may have."""
        return self.max_length - max(map(len, prompts))

    def submit(self, job: Job) -> None:
        """Queue a job, or refuse it if it is past a limit."""
        if job.rows > self.limits.max_rows:
            raise ValueError(
                f"Prompts times `n` times `num_particles` is {job.rows}, and the limit is {self.limits.max_rows}. "
                "Ask for fewer."
            )
        room = self.room_after(job.prompts)
        if job.settings.max_new_tokens > room:
            raise TooLongError(
                f"The prompt has {self.max_length - room} tokens and the reply up to {job.settings.max_new_tokens}, "
                f"but the limit for both together is {self.max_length}. Shorten the prompt, or ask for fewer tokens."
            )
        size = self.model.get_input_embeddings().weight.shape[0]
        if not all(0 <= token < size for prompt in job.prompts for token in prompt):
            raise ValueError(f"The prompt has a token id outside the model's {size} tokens.")
        with self._changed:
            self._waiting = [other for other in self._waiting if not other.cancelled]
            if len(self._waiting) >= self.limits.max_queue:
                raise QueueFullError(f"{len(self._waiting)} requests are waiting, which is the limit. Try again later.")
            self._waiting.append(job)
            self._changed.notify_all()

    def _fit_together(self, jobs: list[Job]) -> bool:
        """A seeded job runs alone, because the rest of a batch changes how its numbers are rounded."""
        if any(job.settings.seed is not None or job.settings.source != jobs[0].settings.source for job in jobs):
            return False
        rows = sum(job.rows for job in jobs)
        length = max(len(p) for job in jobs for p in job.prompts) + max(job.settings.max_new_tokens for job in jobs)
        return rows <= self.limits.max_rows and length <= self.max_length and rows * length <= _BATCH_TOKENS

    def _take_batch(self) -> list[Job]:
        """Wait for the oldest job, and take with it all that fit. Empty if they have gone in the meantime."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or any(not job.cancelled for job in self._waiting))
            self._changed.wait_for(lambda: self._closed, _GATHER_SECONDS)
            batch: list[Job] = []
            for job in self._waiting:
                if not job.cancelled and (not batch or self._fit_together([*batch, job])):
                    batch.append(job)
            self._waiting = [job for job in self._waiting if job not in batch]
            self._running += batch
            return batch

    def _work(self) -> None:
        while not self._closed:
            batch = self._take_batch()
            try:
                if batch:
                    decode_jobs(self.model, self.tokenizer, batch)
            except Exception as error:  # such as running out of memory: the readers are told, and the server goes on
                for job in batch:
                    job.cancel(error)
            with self._changed:
                self._running = [job for job in self._running if job not in batch]
