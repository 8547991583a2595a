"""The OpenAI API."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..files import Json
from ..lm.generate_options import training_remark
from .jobs import Job
from .listening import ApiError
from .prompts import chat_prompt, text_prompt
from .protocol import Body, ChatBody, CompletionBody
from .responses import Answer
from .scheduler import QueueFullError, Scheduler, TooLongError
from .settings import Settings

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**20
_TOOLS_REMARK = "A tool call comes back as text, as the model wrote it, and not under `tool_calls`."


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        return ApiError(error.status_code, f"{error.detail}. This server has {routes}.")
    if isinstance(error, QueueFullError):
        return ApiError(429, str(error), code="rate_limit_exceeded")
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body is incomplete.")
    if isinstance(error, ValueError):
        return ApiError(400, str(error), code="context_length_exceeded" if isinstance(error, TooLongError) else None)
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, f"The request failed with {type(error).__name__}. The server's log has the details.")


async def _refuse(request: Request, error: Exception) -> Response:
    return _as_api_error(error).response()


async def _read(request: Request) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Shorten it.")
    return bytes(data)


async def _cancel_on_leaving(request: Request, job: Job) -> None:
    """The web server reports a disconnect when the client leaves, and also once the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.cancel()


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:  # the status has been sent, so OpenAI's clients look for it here
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
    yield "data: [DONE]\n\n"


@dataclass
class Api:
    """The routes for one model, which clients know as `name`."""

    scheduler: Scheduler
    name: str
    defaults: Settings
    created: int = field(default_factory=lambda: int(time.time()))
    _watchers: set[asyncio.Task[None]] = field(default_factory=set)  # the event loop holds its tasks only weakly

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from outside
        app.get("/health")(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        for kind in (ApiError, HTTPException, QueueFullError, ClientDisconnect, ValueError, Exception):
            app.add_exception_handler(kind, _refuse)
        return app

    async def health(self) -> Json:
        return {"status": "ok", **self.scheduler.load()}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self.name)]}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        limits = {**vars(self.scheduler.limits), "max_length": self.scheduler.max_length}
        return {"id": name, "object": "model", "created": self.created, "owned_by": "lhts", "limits": limits}

    async def chat(self, request: Request) -> Response:
        body = ChatBody.read(await _read(request))
        self._check_name(body.model)
        messages = [message.model_dump(exclude_unset=True) for message in body.messages]
        tools = [tool.model_dump() for tool in body.tools if body.tool_choice != "none"]
        parts = (messages, tools, body.chat_template_kwargs)
        prompt, remarks = await asyncio.to_thread(chat_prompt, self.scheduler.tokenizer, *parts)
        settings = body.settings(self.defaults, self.scheduler.room_after([prompt]))
        job = Job([prompt], replace(settings, keep_special_tokens=bool(tools)), body.n, is_chat=True)
        return await self._answer(request, body, job, remarks + [_TOOLS_REMARK] * bool(tools))

    async def complete(self, request: Request) -> Response:
        body = CompletionBody.read(await _read(request))
        self._check_name(body.model)
        prompts = await asyncio.to_thread(self._prompts, body)
        job = Job(prompts, body.settings(self.defaults, self.scheduler.room_after(prompts)), body.n)
        return await self._answer(request, body, job, [])

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")

    def _prompts(self, body: CompletionBody) -> list[list[int]]:
        """`prompt` is a text or token ids, or a list of either."""
        given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if ids := [item for item in given if isinstance(item, int)]:
            return [ids]
        if len(given) > (limit := self.scheduler.limits.max_rows):
            raise ApiError(400, f"There are {len(given)} prompts, and the limit is {limit}. Send fewer.", "prompt")
        texts = [text_prompt(self.scheduler.tokenizer, item) for item in given if isinstance(item, str)]
        return texts or [item for item in given if isinstance(item, list)]

    async def _answer(self, request: Request, body: Body, job: Job, remarks: list[str]) -> Response:
        temperatures = torch.tensor([job.settings.long_horizon_temperature])
        if not job.settings.num_particles and (remark := training_remark(self.scheduler.model.config, temperatures)):
            remarks = [*remarks, remark]
        if job.settings.num_particles and job.settings.temperature != 1:
            remarks = [*remarks, "The particles' weights undo `temperature`. Set `long_horizon_temperature` instead."]
        self.scheduler.submit(job)
        watcher = asyncio.create_task(_cancel_on_leaving(request, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        answer = Answer(job, self.name, remarks)
        if not body.stream:
            try:
                return JSONResponse(await answer.whole())
            except Exception as error:
                return _as_api_error(error).response()
        chunks = answer.chunks(bool(body.stream_options and body.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that proxies pass each chunk on
        return StreamingResponse(_events(chunks), headers=headers, media_type="text/event-stream")
