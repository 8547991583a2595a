"""The server, through OpenAI's own client."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
import tiny
import torch
from serving import Gate, hosting, wait_until

from lhts_hf import LHTSForCausalLM
from lhts_hf.serve.api import Api
from lhts_hf.serve.scheduler import WORKERS, Limits, Scheduler
from lhts_hf.serve.settings import Settings

CHAT = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]
TOKENIZER = tiny.tokenizer()


@contextmanager
def serving(model, tokenizer=TOKENIZER, api_key=None, limits=None, **defaults):
    with Scheduler(model, tokenizer, limits or Limits()) as scheduler:
        app = Api(scheduler, "me/tiny", Settings(**{"max_new_tokens": 12, **defaults})).app()
        with hosting(app, api_key) as url:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)
            yield SimpleNamespace(model=model, scheduler=scheduler, client=client, host=url.removeprefix("http://"))
            client.close()


@pytest.fixture(scope="module")
def server():
    with serving(tiny.learned("llama"), limits=Limits(max_queue=16)) as running:
        yield running


def complete(server, prompt="abc", stream=False, **body):
    return server.client.completions.create(model="me/tiny", prompt=prompt, stream=stream, extra_body=body)


def chat(server, messages=CHAT, stream=False, **body):
    return server.client.chat.completions.create(model="me/tiny", messages=messages, stream=stream, extra_body=body)


def send(server, body, path="/v1/completions", method="POST", **headers):
    """An open connection, on which a request was sent."""
    connection = http.client.HTTPConnection(server.host)
    connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
    return connection


def generated(model, prompt, seed=0, **options):
    ids = torch.tensor([TOKENIZER(prompt).input_ids])
    torch.manual_seed(seed)
    return model.generate(ids, **{"max_new_tokens": 12, "pad_token_id": 0, **options})[0, ids.shape[1] :]


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_greedy_replies_are_those_of_generate(server):
    settings = {"long_horizon_temperature": 0.4, "temperature": 0}
    reply = chat(server, **settings)
    tokens = generated(server.model, "u:hi<end>\na:", **settings)
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", text_of(tokens))
    assert reply.choices[0].finish_reason == ("stop" if tokens[-1] == tiny.END else "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (8, 8 + len(tokens))
    texts = [text_of(generated(server.model, prompt, **settings)) for prompt in ("abc", "d")]
    choices = complete(server, ["abc", "d"], n=2, **settings).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate([texts[0]] * 2 + [texts[1]] * 2))
    assert complete(server, TOKENIZER("abc").input_ids, **settings).choices[0].text == texts[0]


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_truncation_acts(server, option):
    assert complete(server, **option).choices[0].text == complete(server, temperature=0).choices[0].text


@pytest.mark.parametrize("policy", ["stepwise", "neutral", "exact"])
def test_seeded_particles_are_those_of_generate(server, policy):
    settings = {"long_horizon_temperature": 0.6, "num_particles": 4, "length_policy": policy}
    settings["neutral_repeats"] = 0 if policy == "exact" else 1
    for seed in range(3):
        expected = text_of(generated(server.model, "abc", seed, **settings))
        assert complete(server, seed=seed, **settings).choices[0].text == expected


def test_samples_follow_the_model_at_both_temperatures(server):
    settings = {"long_horizon_temperature": 0.5, "temperature": 2, "max_tokens": 1, "n": 64}
    texts = [choice.text for seed in range(12) for choice in complete(server, seed=seed, **settings).choices]
    chances = (tiny.logits(server.model, TOKENIZER("abc").input_ids, 0.5)[-1] / 2).softmax(-1)
    for token in chances.topk(3).indices:
        assert texts.count(text_of([token])) / len(texts) == pytest.approx(float(chances[token]), abs=0.05)


@pytest.mark.parametrize("particles", [0, 3])
def test_a_stream_adds_up_to_the_whole_reply(server, particles):
    settings = {"long_horizon_temperature": 0.7, "num_particles": particles, "seed": 1, "n": 2}
    whole = chat(server, **settings)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **settings)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_particles_stream_before_they_finish():
    with serving(LHTSForCausalLM.from_base(tiny.base(eos_token_id=None))) as server, Gate(server.model) as gate:
        gate.tickets.release(30)
        with complete(server, stream=True, num_particles=4, max_tokens=40, seed=0) as stream:
            first = next(chunk.choices[0] for chunk in stream if chunk.choices[0].text)
            assert first.finish_reason is None


@pytest.mark.parametrize("particles", [{"temperature": 0}, {"num_particles": 3, "top_k": 1}])
def test_a_stop_string_ends_the_reply_and_is_never_sent(server, particles):
    text = complete(server, temperature=0).choices[0].text
    stop = text[3:6]
    settings = {"stop": ["never", stop], **particles}
    reply = complete(server, **settings)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert reply.usage.completion_tokens == text.index(stop) + 3
    assert "".join(c.choices[0].text for c in complete(server, stream=True, **settings)) == reply.choices[0].text


def test_requests_at_the_same_time_keep_their_own_temperatures_and_seeds(server):
    bodies = [{"prompt": "abcd"[: 1 + i % 4], "long_horizon_temperature": 0.1 + i / 8} for i in range(16)]
    kinds = [{"temperature": 0}, {"num_particles": 2, "top_k": 1}, {"seed": 5}, {"seed": 5, "num_particles": 3}]
    bodies = [{**body, **kinds[i // 4], "max_tokens": 20 - i} for i, body in enumerate(bodies)]
    alone = [complete(server, **body).choices[0].text for body in bodies]
    state = torch.get_rng_state()
    with ThreadPoolExecutor(16) as pool, Gate(server.model) as gate:
        replies = []
        for body in reversed(bodies):
            replies.append(pool.submit(complete, server, **body))
            wait_until(lambda: sum(server.scheduler.load().values()) == len(replies))
            wait_until(lambda: server.scheduler.load()["running"] == min(len(replies), WORKERS))
        gate.open()
        assert [reply.result().choices[0].text for reply in reversed(replies)] == alone
    assert 4 in gate.rows  # the greedy ones shared a batch
    assert torch.equal(state, torch.get_rng_state())


def test_without_a_seed_replies_differ(server):
    assert len({complete(server, temperature=2).choices[0].text for _ in range(4)}) > 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("particles", [0, 3])
def test_a_client_that_leaves_stops_its_work(server, stream, particles):
    body = {"prompt": "abc", "max_tokens": 40, "stream": stream, "num_particles": particles, "seed": 1}
    with Gate(server.model) as gate:
        connections = [send(server, body) for _ in range(WORKERS + 1)]
        wait_until(lambda: server.scheduler.load() == {"running": WORKERS, "waiting": 1})
        for connection in connections:
            connection.close()
        wait_until(lambda: all(job.cancelled for job in server.scheduler._running + server.scheduler._waiting))
        gate.open()
        wait_until(lambda: server.scheduler.load() == {"running": 0, "waiting": 0})
    assert len(gate.rows) == WORKERS  # the passes that had begun, and no other


def test_a_full_queue_is_a_429():
    with serving(tiny.learned(), limits=Limits(max_queue=1)) as server, Gate(server.model) as gate:
        connections = []
        for count in range(1, WORKERS + 2):
            connections.append(send(server, {"prompt": "a", "seed": 0}))
            load = {"running": min(count, WORKERS), "waiting": max(0, count - WORKERS)}
            wait_until(lambda load=load: server.scheduler.load() == load)
        with pytest.raises(openai.RateLimitError):
            complete(server)
        gate.open()
        assert [connection.getresponse().status for connection in connections] == [200] * (WORKERS + 1)


def test_a_failure_is_reported_and_the_server_goes_on(server):
    def fail(*args):
        raise MemoryError("private detail")

    with server.model.get_input_embeddings().register_forward_pre_hook(fail):
        with pytest.raises(openai.InternalServerError, match="failed with MemoryError"):
            complete(server)
        with pytest.raises(openai.APIError, match="failed with MemoryError"):
            list(complete(server, stream=True))
    assert complete(server).usage.completion_tokens > 0


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"long_horizon_temperature": 0}, "long_horizon_temperature"),
        ({"long_horizon_temperature": "0.5"}, "long_horizon_temperature"),
        ({"long_horizon_temp": 0.5}, "Did you mean 'long_horizon_temperature'"),
        ({"num_particles": True}, "num_particles"),
        ({"num_particles": 33, "n": 2}, "limit is 64"),
        ({"num_particles": 2, "temperature": 0}, "greedy"),
        ({"num_particles": 2, "length_policy": "exact", "neutral_repeats": 2}, "neutral_repeats"),
        ({"length_policy": "exact"}, "only with `num_particles`"),
        ({"temperature": 1e-40}, "temperature"),
        ({"max_tokens": 40}, "context_length_exceeded"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"stop": ""}, "at least 1 character"),
        ({"seed": 2**64}, "seed"),
        ({"stream_options": {"include_usage": True}}, "needs `stream`"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS}, "does not read 'tools'"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "does not read 'chat_template'"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs a role and a content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a" * 50}]}, "context_length_exceeded"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, body, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, **body)
    assert set(refusal.value.body) == {"message", "type", "param", "code"}
    assert named in f"{refusal.value.body['message']} {refusal.value.code}"


@pytest.mark.parametrize(
    ("status", "body", "options"),
    [
        (400, b"{", {}),
        (400, b"[]", {}),
        (400, b'{"prompt": "a", "temperature": NaN}', {}),
        (400, b'{"prompt": "\\ud800"}', {}),
        (400, {"prompt": [64]}, {}),
        (400, {"prompt": "a", "logprobs": 0}, {}),
        (404, {"prompt": "a", "model": "another"}, {}),
        (404, {}, {"path": "/v1/embeddings"}),
        (405, {}, {"method": "GET"}),
        (413, {"prompt": "a" * 2**20}, {}),
        (403, {"prompt": "a"}, {"Origin": "http://site.invalid"}),
        (403, {"prompt": "a"}, {"Host": "site.invalid"}),
    ],
)
def test_every_error_has_openais_form(server, status, body, options):
    response = send(server, body, **options).getresponse()
    assert (response.status, json.load(response)["error"]["type"]) == (status, "invalid_request_error")


def test_values_that_ask_for_nothing_are_taken_and_the_default_length_fits(server):
    idle = {"frequency_penalty": 0.0, "logprobs": False, "logit_bias": {}, "stop": None, "tools": [], "user": "me"}
    assert chat(server, seed=0, **idle).choices == chat(server, seed=0).choices
    assert complete(server, "a" * 45).usage.total_tokens <= 47
    assert complete(server, "").usage.prompt_tokens == 0


def test_tools_and_earlier_calls_reach_the_template():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}{{ m.role[0] }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.zone }}{% endfor %}{% endfor %}"
    )
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "be"}], "mood": "calm"},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "annotations": []},
        {"role": "tool", "content": "noon"},
    ]
    with serving(tiny.learned(), tokenizer) as server:
        reply = chat(server, messages, tools=TOOLS)
        assert reply.usage.prompt_tokens == len("clock" + "sbe" + "aUTC" + "tnoon")
        unread, as_text = reply.lhts["warnings"]
        assert "'mood'" in unread and "as text" in as_text
        assert chat(server, messages, tools=TOOLS, tool_choice="none").usage.prompt_tokens == len("sbeaUTCtnoon")


def test_the_key_the_defaults_and_the_list_of_models():
    defaults = {"long_horizon_temperature": 0.5, "num_particles": 2, "neutral_repeats": 2}
    with serving(LHTSForCausalLM.from_base(tiny.base()), api_key="secret", **defaults) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        assert send(server, {"prompt": "a"}).getresponse().status == 401
        assert [model.id for model in server.client.models.list()] == ["me/tiny"]
        assert server.client.models.retrieve("me/tiny").limits["max_length"] == 47
        assert complete(server).lhts == {**defaults, "length_policy": "stepwise", "warnings": []}
        assert complete(server, length_policy="exact").lhts["neutral_repeats"] == 0
        assert "untrained" in complete(server, num_particles=0).lhts["warnings"][0]
