"""Measure `lhts serve` under many clients with mixed lengths, beside other servers, and print a table.

Each client streams its requests one after another, through OpenAI's client. The servers take turns, a round at a time.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openai
from servers import NAME, Server, lhts_serve, started

from lhts_hf.core.intervals import mean
from lhts_hf.files import Json

_OPENINGS = ("Write a long essay on", "Tell a long story about", "Explain in detail the history of", "List 20 facts on")
_TOPICS = ("rain", "bread", "chess", "the moon", "rivers", "sleep", "iron", "bees", "maps", "glass", "tea", "ships")
_PLACES = ("Peru", "Japan", "Egypt", "Norway", "India", "Kenya")
_THIS = "this checkout"


def _workload(options: argparse.Namespace, seed: int) -> list[list[tuple[str, int]]]:
    """Each client's prompts, with their lengths. Every length is as common as the others."""
    generator = random.Random(seed)
    count = options.clients * options.requests
    prompts = generator.sample(
        ["{} {} in {}.".format(*p) for p in itertools.product(_OPENINGS, _TOPICS, _PLACES)], count
    )
    lengths = generator.sample(list(itertools.islice(itertools.cycle(options.lengths), count)), count)
    return [list(zip(prompts, lengths, strict=True))[client :: options.clients] for client in range(options.clients)]


async def _round(server: Server, workload: list[list[tuple[str, int]]], settings: Json) -> Json:
    waits: list[tuple[float, int]] = []  # for each first text: the seconds, and the chunks that others got meanwhile
    chunks = 0
    tokens = 0

    async def one_client(client: openai.AsyncOpenAI, requests: list[tuple[str, int]]) -> None:
        nonlocal chunks, tokens
        for prompt, length in requests:
            asked: tuple[float, int] | None = (time.perf_counter(), chunks)
            async for chunk in await client.chat.completions.create(
                model=NAME,
                messages=[{"role": "user", "content": prompt}],
                max_tokens=length,
                stream=True,
                stream_options={"include_usage": True},
                extra_body=settings,
            ):
                tokens += chunk.usage.completion_tokens if chunk.usage else 0
                if any(choice.delta.content for choice in chunk.choices):
                    if asked is not None:
                        waits.append((time.perf_counter() - asked[0], chunks - asked[1]))
                    asked = None
                    chunks += 1

    fresh = {"Connection": "close"}  # a server may drop a kept connection just as it is used again
    url = f"{server.url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, default_headers=fresh) as client:
        began = time.perf_counter()
        used = server.cpu_seconds()
        await asyncio.gather(*(one_client(client, requests) for requests in workload))
    return {
        "tokens": tokens,
        "seconds": time.perf_counter() - began,
        "cpu": server.cpu_seconds() - used,
        "waits": waits,
    }


def _start_servers(options: argparse.Namespace, stack: ExitStack) -> dict[str, Server]:
    servers = {_THIS: stack.enter_context(lhts_serve(options.model))}
    if options.checkout:
        servers["other checkout"] = stack.enter_context(lhts_serve(options.model, checkout=options.checkout))
    if options.gguf:
        sizes = ["--parallel", str(options.clients), "--ctx-size", str(256 * options.clients)]
        threads = ["--threads", os.environ.get("OMP_NUM_THREADS", "-1")]
        command = [options.llama_server, "--model", options.gguf, *sizes, *threads]
        servers["llama-server"] = stack.enter_context(started(command))
    return servers


def _row(name: str, rounds: list[Json]) -> str:
    tokens, seconds, cpu = (np.array([own[key] for own in rounds]) for key in ("tokens", "seconds", "cpu"))
    rates = [mean(tokens / spent) for spent in (seconds, cpu)]
    cells = [f"{rate['value']:.0f} ± {rate['high'] - rate['value']:.0f}" if rate else "" for rate in rates]
    median, late = np.percentile([wait for own in rounds for wait in own["waits"]], [50, 95], axis=0)
    return f"| {name} | {' | '.join(cells)} | {median[0]:.2f}, {late[0]:.2f} | {median[1]:.0f}, {late[1]:.0f} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A chat model.")
    parser.add_argument("--checkout", type=Path, help="Also measure the server of the lhts_hf in this folder.")
    parser.add_argument("--gguf", help="Also measure llama-server on this file of the same model.")
    parser.add_argument("--llama_server", default="llama-server", help="The program.")
    parser.add_argument("--clients", type=int, default=16, help="At once.")
    parser.add_argument("--requests", type=int, default=2, help="Of each client, in a round.")
    parser.add_argument("--rounds", type=int, default=3, help="At least 2, for the interval.")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2, 8, 24, 96], help="Of the replies.")
    parser.add_argument("--num_particles", type=int, default=0, help="At T = 0.25. 0 is greedy decoding.")
    parser.add_argument("--output", type=Path, help="Also write every round's figures to this JSON file.")
    options = parser.parse_args(argv)
    particles = {"num_particles": options.num_particles, "long_horizon_temperature": 0.25}
    settings = particles if options.num_particles else {"temperature": 0}
    results = defaultdict(list)
    with ExitStack() as stack:
        servers = _start_servers(options, stack)
        for server in servers.values():  # the first pass is slower
            asyncio.run(_round(server, [[("Hello.", 2)]], settings))
        for seed, name in itertools.product(range(options.rounds), servers):
            results[name].append(asyncio.run(_round(servers[name], _workload(options, seed), settings)))
            if options.output:
                options.output.write_text(json.dumps(results))
        buckets = dict(re.findall(r'lhts_queue_steps_bucket\{le="(.+)"\} (\d+)', servers[_THIS].get("/metrics")))

    print("| Server | Tokens a second | Tokens a CPU second | First text, s: median, p95 | Others' chunks before it |")
    print("|---" * 5 + "|")
    for name, rounds in results.items():
        print(_row(name, rounds))
    print(f"\nIn {_THIS}, {buckets['1.0']} of {buckets['+Inf']} requests started within 2 steps.")


if __name__ == "__main__":
    main()
