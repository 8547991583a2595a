"""Each form of reasoning and tool calls, from its chat template to OpenAI's client."""

import json
from pathlib import Path
from typing import Literal

import forms
import openai
import pydantic
import pytest
import scripted
from serving import CHAT, NAME, serving

from lhts_hf import SamplingParams
from lhts_hf.answers.objects import read_json
from lhts_hf.inference.template_marks import marks_of
from lhts_hf.serve.round_trip import round_trip_fault


class Place(pydantic.BaseModel):
    city: str


class Ship(pydantic.BaseModel):
    code: str
    mode: Literal["air", "sea"]
    rush: bool
    to: Place


TOOLS = [openai.pydantic_function_tool(Ship)]
LOOSE = [{"type": "function", "function": {"name": "Ship", "parameters": Ship.model_json_schema()}}]
CALL = ("Ship", {"code": "  12\n", "mode": "sea", "rush": True, "to": {"city": "Köln"}})
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


@pytest.fixture(scope="module", params=forms.FORMS)
def server(request):
    own = forms.tokenizer(request.param)

    def script(prompt):
        return forms.written(own, '{"n": 7}') if ":sent" in prompt else forms.written(own, calls=[CALL])

    with serving(scripted.llm(script, own), temperature=0, max_new_tokens=300) as running:
        yield running


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def ask(server, messages, stream, **body):
    if not stream:
        return server.client.chat.completions.create(model=NAME, messages=messages, **body).choices[0]
    with server.client.chat.completions.stream(model=NAME, messages=messages, **body) as events:
        return events.get_final_completion().choices[0]


@pytest.mark.parametrize(("stream", "tools"), [(False, LOOSE), (True, TOOLS)], ids=["whole", "streamed and strict"])
def test_two_turns_of_tool_use(server, stream, tools):
    first = ask(server, CHAT, stream, tools=tools)
    assert (first.message.reasoning_content, calls_of(first.message)) == ("Hm.", [CALL])
    assert (first.message.content or "", first.finish_reason) == ("", "tool_calls")
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "sent"}
    schema = (
        {} if stream else {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}
    )
    second = ask(server, [*CHAT, first.message, result], stream, tools=tools, **schema).message
    assert (second.reasoning_content, second.content, calls_of(second)) == ("Hm.", '{"n": 7}', [])


def test_a_required_call_is_in_the_models_own_form(server):
    assert calls_of(ask(server, CHAT, False, tools=TOOLS, tool_choice="required").message) == [CALL]


def test_votes_and_marking_see_the_calls_and_no_reasoning(server):
    own = server.llm.tokenizer
    final = marks_of(own).final(forms.written(own, calls=[("f", {"a": "b"})]), "<think>\n{% endif" in own.chat_template)
    assert json.loads(read_json(final)) == {"name": "f", "arguments": {"a": "b"}}
    llm = scripted.llm(forms.written(own, "34 a", reasoning="Try a"), own)
    assert llm.chat("x", SamplingParams(temperature=0, stop="a"))[0].final == "34"


def test_a_forced_call_keeps_to_its_schema():
    own = forms.tokenizer("xml")
    wrong = forms.written(own, calls=[("Ship", {"mode": "air"})])
    tools = [
        {"type": "function", "function": {"name": "Ship", "parameters": {"properties": {"mode": {"enum": ["sea"]}}}}}
    ]
    with serving(scripted.llm(wrong, own), temperature=0, max_new_tokens=200) as server:
        assert calls_of(ask(server, CHAT, False, tools=tools).message) == [("Ship", {"mode": "air"})]
        forced = ask(server, CHAT, False, tools=tools, tool_choice={"type": "function", "function": {"name": "Ship"}})
        assert calls_of(forced.message) == [("Ship", {"mode": "sea"})]
        cut = ask(server, CHAT, False, tools=tools, stop="</param")
        assert (calls_of(cut.message), cut.finish_reason) == ([], "stop")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.f json",
    ],
)
def test_a_channel_may_name_its_function_last(header):
    parsed = marks_of(forms.tokenizer("channels")).parse(header + '<|message|>{"a": 1}', False, {"f": {}}, "ended")
    assert (parsed.content, parsed.calls) == ("Wait." if "Wait" in header else "", [("f", {"a": 1})])


def test_a_prompt_that_closes_empty_reasoning_has_not_opened_it():
    text = forms.template("", thought="<r>{{ m.reasoning_content }}</r>", opening="<r></r>")
    assert scripted.llm("Hi", scripted.tokenizer(text)).chat("a")[0].final == "Hi"


def test_a_template_that_expects_calls_in_the_content_gets_them_there():
    template = "{{ tools is none }}{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    own = scripted.tokenizer(template + "{{ 'assistant:' * add_generation_prompt }}", special=["<|tool_call_start|>"])
    said = "<|tool_call_start|>[Ship(code='a\\'b')]<|tool_call_end|>"
    seen = []
    with serving(scripted.llm(lambda prompt: seen.append(prompt) or said, own), max_new_tokens=80) as server:
        message = ask(server, CHAT, False, tools=LOOSE).message
        assert calls_of(message) == [("Ship", {"code": "a'b"})]
        ask(server, [*CHAT, message, {"role": "tool", "content": "sent"}], False, tools=LOOSE)
    assert '[Ship(code="a\'b")]' in seen[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("remark", ["", "One moment."])
def test_a_template_may_name_recipients_and_take_arguments_as_text(remark, stream):
    call = "{{ '>>>' + c.function.name + '\\n' + c.function.arguments }}"
    own = scripted.tokenizer(forms.template(call, thought="", content=">>>all\n{{ m.content }}", opening=">>>"))
    assert round_trip_fault(own) is None
    said = f"all\n{remark}>>>" * bool(remark) + f"Ship\n{json.dumps(CALL[1])}"

    def script(prompt):
        return "all\nDone." if f">>>Ship\n{json.dumps(CALL[1], ensure_ascii=False)}" in prompt else said

    with serving(scripted.llm(script, own), temperature=0, max_new_tokens=200) as server:
        first = ask(server, CHAT, stream, tools=LOOSE).message
        assert (first.content or "", calls_of(first)) == (remark, [CALL])
        second = ask(server, [*CHAT, first, {"role": "tool", "content": "sent"}], stream, tools=LOOSE).message
        assert (second.content, calls_of(second)) == ("Done.", [])


def test_a_template_that_fails_the_round_trip_refuses_tools():
    lossy = forms.FORMS["xml"][0].replace("{{ v if v is string", "{{ v[:9] if v is string")
    own = scripted.tokenizer(lossy)
    assert round_trip_fault(own)
    with serving(scripted.llm("Hm.</think>Hi", own), max_new_tokens=30) as server:
        assert server.chat().choices[0].message.content == "Hi"
        with pytest.raises(openai.BadRequestError, match="fails the round trip"):
            server.chat(tools=LOOSE)


class Circle(pydantic.BaseModel):
    kind: Literal["circle"] = "circle"


class Square(pydantic.BaseModel):
    kind: Literal["square"] = "square"


class Drawing(pydantic.BaseModel):
    shape: Circle | Square = pydantic.Field(discriminator="kind")
    key: pydantic.UUID4
    file: Path


def test_schemas_as_pydantic_and_openai_write_them():
    said = '{"shape": {"kind": "square"}, "key": "12345678-1234-4234-8234-123456789abc", "file": "\\/caf\\u00e9"}'
    with serving(scripted.llm(said, forms.tokenizer("json")), temperature=0, max_new_tokens=200) as server:
        reply = server.client.chat.completions.parse(model=NAME, messages=CHAT, response_format=Drawing)
        assert (reply.choices[0].message.content, reply.lhts["warnings"]) == (said, [])
        loose = {"uniqueItems": True, "properties": {"file": {"type": "string", "pattern": "^(?!a)"}}}
        wanted = {"name": "a", "schema": loose}
        (warning,) = server.chat(response_format={"type": "json_schema", "json_schema": wanted}).lhts["warnings"]
        assert "uniqueItems" in warning
        assert "(?!a)" in warning
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            server.chat(response_format={"type": "json_schema", "json_schema": {**wanted, "strict": True}})


def test_the_servers_reward_reads_the_request_and_is_reported():
    def reward(text, finished, row):
        return {"hi": 2.0, "no": -float("inf")}[row["question"]] if finished else 0.0

    with serving(scripted.llm("Hi"), reward=reward) as server:
        assert server.chat(n=2).lhts["rewards"] == [2.0, 2.0]
        rejected = server.complete("no").lhts
        assert (rejected["rewards"], len(rejected["warnings"])) == ([None], 1)
        assert "The reward failed" in server.complete("other").lhts["warnings"][-1]


def test_what_openais_client_defines():
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    own = scripted.tokenizer(forms.WITHOUT_REASONING)
    with serving(scripted.llm("Hi", own), temperature=0, max_new_tokens=200) as server:
        for mode, calls in (("auto", []), ("required", [("b", {})])):
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
            assert calls_of(server.chat(tools=tools, tool_choice=choice).choices[0].message) == calls
        refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
        reply = server.chat([*CHAT, refusal, *CHAT], logprobs=True)
        assert (
            reply.usage.prompt_tokens == server.chat([*CHAT, {**refusal, "content": "No."}, *CHAT]).usage.prompt_tokens
        )
        assert "".join(entry.token for entry in reply.choices[0].logprobs.content) == "Hi"
