"""Servers of tiny models, each in a thread on a free port of 127.0.0.1."""

import threading
import time
from contextlib import contextmanager

from lhts_hf.serve.listening import address, listen, web_server


def wait_until(condition):
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.01)
    raise TimeoutError


@contextmanager
def hosting(app, api_key=None):
    """The app's URL."""
    with listen("127.0.0.1", 0) as listener:
        server = web_server(app, listener, api_key)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield address(listener)
        finally:
            server.should_exit = True
            thread.join()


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
