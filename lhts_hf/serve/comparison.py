"""What the playground shows: one prompt answered at ordinary temperature and at a long horizon one."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

import torch

from ..lm.decode_vocabulary import pick
from ..lm.model_prefix import pad_left
from ..model import LHTSForCausalLM
from .jobs import Job
from .scheduler import Scheduler
from .settings import Settings


def ordinary(settings: Settings) -> Settings:
    """The base model at the product of both temperatures, as in `lhts generate --compare_myopic`."""
    temperature = settings.long_horizon_temperature * settings.temperature
    return replace(
        settings, long_horizon_temperature=1.0, temperature=temperature, num_particles=0, from_reference=True
    )


@torch.no_grad()
def log_likelihood(model: LHTSForCausalLM, prompt: list[int], reply: Sequence[int]) -> float:
    """log p of a reply, from one pass."""
    reference = model.reference()
    config = model.config
    input_ids, mask, _ = pad_left([[*(prompt or config.empty_prompt), *reply]], config.start_token_id, reference.device)
    hidden = reference.hidden_states(input_ids, mask, torch.ones(1))[0, -len(reply) - 1 : -1]
    return float(pick(reference.head(hidden).log_softmax(-1), input_ids[0, -len(reply) :]).sum())


async def stream_reply(scheduler: Scheduler, job: Job) -> AsyncGenerator[tuple[str, str], None]:
    """The reply so far, and at its end a line with its likelihood and time."""
    began = time.perf_counter()
    scheduler.submit(job)
    text = ""
    try:
        async for update in job.updates():
            text += update.text
            seconds = time.perf_counter() - began
            yield text, ""
            if update.finish_reason:
                count = len(update.tokens)
                total = await asyncio.to_thread(log_likelihood, scheduler.model, job.prompts[0], update.tokens)
                ending = ", cut off" if update.finish_reason == "length" else ""
                yield (
                    text,
                    f"log p {total:.1f} ({total / count:.2f} a token) · {count} tokens{ending} · {seconds:.1f} s",
                )
    finally:
        job.cancel()
