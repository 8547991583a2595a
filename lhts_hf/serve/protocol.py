"""The bodies of OpenAI's requests. What we cannot do is refused by name."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from ..data.report import shorten, suggestion
from ..files import Json
from .listening import ApiError
from .settings import Settings

MAX_STOP_STRINGS = 16
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Count = Annotated[int, Field(ge=1)]
_Whole = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_PASSED_ON = {"long_horizon_temperature", "temperature", "num_particles", "length_policy", "neutral_repeats"}
_PASSED_ON |= {"top_k", "top_p", "min_p", "seed", "stream"}
# Parameters that we lack, each with the value that asks for nothing. Many clients send those unasked.
_UNSUPPORTED: Json = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Open(BaseModel):
    """Other keys go to the chat template."""

    model_config = ConfigDict(strict=True, extra="allow")


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Function(_Open):
    name: str


class _Tool(_Open):
    type: Literal["function"]
    function: _Function


class _Call(_Function):
    arguments: str | dict[str, object]


class _ToolCall(_Open):
    function: _Call


class _TextPart(_Open):
    type: Literal["text"]
    text: str


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] | str | None = None
    tool_calls: list[_ToolCall] | None = None


class Body(_Strict):
    """What chat and text completions share. None leaves the server's default."""

    unsupported: ClassVar[Json] = _UNSUPPORTED

    model: str | None = None
    long_horizon_temperature: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    num_particles: _Whole | None = None
    length_policy: Literal["stepwise", "neutral", "exact"] | None = None
    neutral_repeats: Annotated[int, Field(ge=0, le=1000)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: _Whole | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: _Count = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOP_STRINGS)] | _Stop | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str | None = None  # the client's own label, which asks for nothing

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        asked = {key: value for key, value in given.items() if value is not None and value != cls.unsupported.get(key)}
        for name in asked:
            if name not in cls.model_fields:
                hint = "" if name in cls.unsupported else suggestion(name[:100], cls.model_fields)
                message = f"This server does not support {shorten(name)}. Remove it.{hint}"
                raise ApiError(400, message, name[:100], "unsupported_parameter")
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            # Each branch of a union reports. One that got past the value's type has the most to say.
            fault = max(error.errors(), key=lambda fault: (not fault["type"].endswith("_type"), len(fault["loc"])))
            place = ".".join(str(part) for part in fault["loc"] if str(part).isalnum() or str(part).isidentifier())
            found = "" if fault["type"] == "missing" else f", but it is {shorten(fault['input'])}"
            raise ApiError(400, f"`{place}`: {fault['msg']}{found}.", str(fault["loc"][0]), "invalid_value") from None

    def settings(self, defaults: Settings, room: int) -> Settings:
        """The server's `defaults`, changed by this body. A default length gives way to the `room` after the prompt."""
        given = self.model_dump(include=_PASSED_ON, exclude_none=True)
        if not given.get("num_particles", defaults.num_particles) and (self.length_policy or self.neutral_repeats):
            name = "length_policy" if self.length_policy else "neutral_repeats"
            raise ApiError(400, f"`{name}` has an effect only with `num_particles`. Add that, or remove this.", name)
        if self.stream_options and not self.stream:
            raise ApiError(400, "`stream_options` needs `stream`.", "stream_options")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "`max_tokens` and `max_completion_tokens` differ. Give one.", "max_tokens")
        if self.length_policy == "exact":
            given.setdefault("neutral_repeats", 0)
        length = self.max_tokens or self.max_completion_tokens or max(1, min(defaults.max_new_tokens, room))
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        return replace(defaults, **given, max_new_tokens=length, stop=stop)


class ChatBody(Body):
    unsupported: ClassVar[Json] = {**_UNSUPPORTED, "logprobs": False, "top_logprobs": 0}

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, object] = {}


class CompletionBody(Body):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
