"""Starting servers for a study, each in its own process on a free port of 127.0.0.1."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

NAME = "model"
_THIS_CHECKOUT = Path(__file__).parents[2]


class Server(NamedTuple):
    url: str
    process: psutil.Process

    def get(self, path: str) -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path) as response:
            return response.read().decode()

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextmanager
def started(command: Sequence[str], folder: Path | None = None) -> Iterator[Server]:
    """Run a command that takes --host and --port, until it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != "LHTS_API_KEY"}
    with tempfile.TemporaryFile("w+") as log:
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=folder, env=environment)
        server = Server(f"http://127.0.0.1:{port}", process)
        try:
            while process.poll() is None:
                with suppress(OSError):
                    server.get("/health")
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise SystemExit(log.read())
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
                process.wait()


@contextmanager
def lhts_serve(model: str, *flags: str, checkout: Path = _THIS_CHECKOUT) -> Iterator[Server]:
    model = os.path.abspath(model) if os.path.exists(model) else model
    command = [sys.executable, "-m", "lhts_hf", "serve", "--model", model, "--served_model_name", NAME, *flags]
    with started(command, checkout) as server:
        yield server
