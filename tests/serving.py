"""Servers of tiny models, each in a thread on a free port of 127.0.0.1."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai
import uvicorn

from lhts_hf import LLM, SamplingParams
from lhts_hf.serve.api import Api
from lhts_hf.serve.listening import address, listen, web_server
from lhts_hf.serve.scheduler import Limits, Scheduler

NAME = "me/tiny"
CHAT = [{"role": "user", "content": "hi"}]


def wait_until(condition):
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.01)
    raise TimeoutError


@contextmanager
def _running(app, api_key, port, on_shutdown):
    with listen("127.0.0.1", port) as listener:
        server = web_server(app, listener, api_key, on_shutdown)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield server, address(listener)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def hosting(app, api_key=None, port=0, on_shutdown=lambda: None):
    """The app's URL."""
    with _running(app, api_key, port, on_shutdown) as (_, url):
        yield url


@dataclass
class Served:
    llm: LLM
    scheduler: Scheduler
    web: uvicorn.Server
    url: str
    client: openai.OpenAI

    def complete(self, prompt="abc", stream=False, **body):
        return self.client.completions.create(model=NAME, prompt=prompt, stream=stream, extra_body=body)

    def chat(self, messages=CHAT, stream=False, **body):
        return self.client.chat.completions.create(model=NAME, messages=messages, stream=stream, extra_body=body)

    def send(self, body, path="/v1/completions", method="POST", **headers):
        """An open connection, on which a request was sent."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
        return connection


@contextmanager
def serving(llm, api_key=None, limits=None, **defaults):
    """`lhts serve` on `llm`, with a client. `defaults` are its sampling flags."""
    with Scheduler(llm, limits or Limits()) as scheduler:
        app = Api(scheduler, NAME, SamplingParams(**{"max_new_tokens": 12, **defaults})).app()
        with _running(app, api_key, 0, scheduler.close) as (web, url):
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)
            yield Served(llm, scheduler, web, url, client)
            client.close()


class Gate:
    """Holds up each pass of a model until it is let through, and notes how many rows each had."""

    def __init__(self, model):
        self.rows = []
        self.tickets = threading.Semaphore(0)
        self.hook = model.get_input_embeddings().register_forward_pre_hook(self.hold)

    def hold(self, layer, inputs):
        self.rows.append(len(inputs[0]))
        self.tickets.acquire(timeout=60)

    def open(self):
        self.tickets.release(100_000)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()
        self.hook.remove()
