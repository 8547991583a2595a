"""Measure `lhts serve` with one client and with many, with and without particles, and print a table.

It starts its own server. Each client streams its requests one after another, through OpenAI's client.
"""

import argparse
import asyncio
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openai
from scipy import stats

_TOPICS = ("rain", "bread", "chess", "the moon", "rivers", "sleep", "iron", "bees")


class Timing(NamedTuple):
    first_text: float  # seconds
    whole: float
    tokens: int


@contextmanager
def _server(model: str) -> Iterator[openai.AsyncOpenAI]:
    key = secrets.token_hex(8)
    command = [sys.executable, "-m", "lhts_hf", "serve", "--model", model, "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stream:
        process = subprocess.Popen(command, stdout=stream, stderr=stream, env={**os.environ, "LHTS_API_KEY": key})
        try:
            while not (urls := [word for word in log.read_text().split() if word.endswith("/v1")]):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield openai.AsyncOpenAI(base_url=urls[0], api_key=key, max_retries=0)
        finally:
            process.terminate()
            process.wait()


async def _request(client: openai.AsyncOpenAI, options: argparse.Namespace, particles: int, index: int) -> Timing:
    began = time.perf_counter()
    stream = await client.chat.completions.create(
        model=options.model,
        messages=[{"role": "user", "content": f"{options.prompt} {_TOPICS[index % len(_TOPICS)]}."}],
        max_tokens=options.max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"long_horizon_temperature": 0.4 + index % 3 / 10, "num_particles": particles},
    )
    first_text = None
    tokens = 0
    async for chunk in stream:
        if first_text is None and any(choice.delta.content or choice.finish_reason for choice in chunk.choices):
            first_text = time.perf_counter() - began
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return Timing(first_text or 0, time.perf_counter() - began, tokens)


async def _round(client: openai.AsyncOpenAI, options: argparse.Namespace, clients: int, particles: int) -> list[Timing]:
    async def one_client(number: int) -> list[Timing]:
        return [await _request(client, options, particles, number + turn) for turn in range(options.requests)]

    return [timing for own in await asyncio.gather(*map(one_client, range(clients))) for timing in own]


async def _measure(client: openai.AsyncOpenAI, options: argparse.Namespace, clients: int, particles: int) -> dict:
    timings = []
    rates = []
    for _ in range(options.rounds):
        began = time.perf_counter()
        found = await _round(client, options, clients, particles)
        rates.append(sum(timing.tokens for timing in found) / (time.perf_counter() - began))
        timings += found
    first_text, whole, tokens = np.array(timings).T
    return {
        "clients": clients,
        "particles": particles,
        "replies": len(timings),
        "tokens": int(tokens.sum()),
        "tokens_per_second": [np.mean(rates), stats.sem(rates) * stats.t.ppf(0.975, len(rates) - 1)],
        "first_text": np.percentile(first_text, [50, 95]).tolist(),
        "whole": np.percentile(whole, [50, 95]).tolist(),
    }


async def _measure_all(client: openai.AsyncOpenAI, options: argparse.Namespace) -> list[dict]:
    async with client:
        await _request(client, options, options.num_particles, 0)  # the first pass is slower
        cases = [(clients, particles) for particles in (0, options.num_particles) for clients in (1, options.clients)]
        return [await _measure(client, options, *case) for case in cases]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A chat model.")
    parser.add_argument("--clients", type=int, default=16, help="At once.")
    parser.add_argument("--requests", type=int, default=1, help="Of each client, in a round.")
    parser.add_argument("--rounds", type=int, default=3, help="At least 2, for the interval.")
    parser.add_argument("--num_particles", type=int, default=4, help="Beside none.")
    parser.add_argument("--max_tokens", type=int, default=20, help="Of a reply.")
    parser.add_argument("--prompt", default="Tell me about", help="A topic follows it.")
    parser.add_argument("--output", type=Path, help="Also write the figures to this JSON file.")
    options = parser.parse_args(argv)
    if options.rounds < 2:
        parser.error("--rounds must be at least 2.")
    with _server(options.model) as client:
        rows = asyncio.run(_measure_all(client, options))
    print("| Clients | Particles | Tokens a second, ± 95% | First text, s: median, p95 | Whole reply, s: median, p95 |")
    print("|---|---|---|---|---|")
    for row in rows:
        rate = "{:.0f} ± {:.0f}".format(*row["tokens_per_second"])
        times = " | ".join("{:.2f}, {:.2f}".format(*row[name]) for name in ("first_text", "whole"))
        print(f"| {row['clients']} | {row['particles']} | {rate} | {times} |")
    if options.output:
        options.output.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
