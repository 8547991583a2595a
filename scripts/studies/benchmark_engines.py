"""GGUF files and a server's URL beside torch, on word problems: the figures of docs/results/engines.md.

    python scripts/studies/benchmark_engines.py speed QUESTIONS MODEL Q8_0.gguf
    python scripts/studies/benchmark_engines.py rows QUESTIONS MODEL Q8_0.gguf
    python scripts/studies/benchmark_engines.py agreement QUESTIONS MODEL F32.gguf Q8_0.gguf Q4_K_M.gguf
    python scripts/studies/benchmark_engines.py server QUESTIONS MODEL Q8_0.gguf --program llama-server

QUESTIONS is a file of word problems, and the GGUF files are conversions of MODEL. Everything runs on one thread, and
times are CPU seconds. The engines take turns, so that a busy machine slows them alike.
"""

import argparse
import resource
import socket
import subprocess
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import llama_cpp
import numpy as np
import psutil
import tenacity
import torch
from search_costs import PROMPT
from torch import Tensor

from lhts_hf import LLM, SamplingParams
from lhts_hf.backends.gguf import predictor as gguf_predictor
from lhts_hf.backends.gguf.library import BatchEntry, Context, GgufFile
from lhts_hf.cli.machine import load_llm
from lhts_hf.core.intervals import mean, ratio, show
from lhts_hf.data.prompting import Prompter
from lhts_hf.data.question_files import read_questions
from lhts_hf.data.questions import Question
from lhts_hf.inference.replies import Prompt, Reply

SEARCH = SamplingParams(sampler="search", max_new_tokens=96, seed=0)
BATCH = 8  # questions, which is `LLM`'s default of 32 rows
_BARE_CELLS = 4096
_BARE_SEQUENCES = 48


@cache
def _read(path: Path) -> tuple[Prompter, list[Question]]:
    return read_questions(path, PROMPT)


def answer(llm: LLM, path: Path, places: slice, params: SamplingParams = SEARCH) -> tuple[list[Prompt], list[Reply]]:
    """Replies to some of 64 questions, which are spread evenly through the file."""
    prompter, questions = _read(path)
    prompts = llm.runner.ask(prompter, questions[:: max(1, len(questions) // 64)][places])
    return prompts, llm.runner.sample(prompts, replace(params, stop=prompter.stop_strings()))


class Mirrored(Context):
    """A context that repeats each call on a bare one, which has its full size from the start and samples nothing.

    `bare_seconds` is the time inside llama.cpp's own decoding there, and `extra_seconds` all that mirroring adds.
    """

    bare_seconds = 0.0
    extra_seconds = 0.0

    def __init__(self, model: GgufFile) -> None:
        super().__init__(model)
        with self._mirroring():
            self.bare = Context(model)
            self.bare.grow(_BARE_CELLS, _BARE_SEQUENCES)

    @contextmanager
    def _mirroring(self) -> Iterator[None]:
        begin = time.process_time()
        yield
        Mirrored.extra_seconds += time.process_time() - begin

    def copy(self, source: int, target: int) -> None:
        with self._mirroring():
            self.bare.copy(source, target)
        super().copy(source, target)

    def cut(self, sequence: int, length: int) -> bool:
        with self._mirroring():
            self.bare.cut(sequence, length)
        return super().cut(sequence, length)

    def run(self, entries: Sequence[BatchEntry]) -> Tensor:
        process = llama_cpp.llama_process

        def timed(*arguments: object) -> int:
            begin = time.process_time()
            status = process(*arguments)
            Mirrored.bare_seconds += time.process_time() - begin
            return status

        with self._mirroring(), patch.object(llama_cpp, "llama_process", timed):
            self.bare.run(entries)
        return super().run(entries)


class Turn(NamedTuple):
    seconds: float
    bare_seconds: float
    rows: int
    peak_megabytes: float


@cache
def _loaded(model: str, dtype: str | None) -> LLM:
    torch.set_num_threads(1)
    return load_llm(model, dtype=dtype)


def take_turn(model: str, dtype: str | None, path: Path, places: slice, mirrors: bool) -> Turn:
    """Each engine has a process of its own for this, so that its memory can be told."""
    llm = _loaded(model, dtype)
    _read(path)
    Mirrored.bare_seconds = 0
    Mirrored.extra_seconds = 0
    with patch.object(gguf_predictor, "Context", Mirrored if mirrors else Context):
        begin = time.process_time()
        _, replies = answer(llm, path, places)
        seconds = time.process_time() - begin - Mirrored.extra_seconds
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Turn(seconds, Mirrored.bare_seconds, sum(reply.rows for reply in replies), peak)


def speed(options: argparse.Namespace) -> None:
    engines = {"GGUF": (options.files[0], None)}
    engines |= {f"torch, {dtype}": (options.model, dtype) for dtype in options.dtypes}
    batches = [slice(BATCH * number, BATCH * (number + 1)) for number in range(options.batches)]
    lone = [slice(-number - 2, -number - 1) for number in range(options.lone)]
    turns: dict[str, list[Turn]] = {name: [] for name in engines}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in engines}
        for number, places in enumerate(batches + lone):
            for name, engine in engines.items():  # memory is read after the first batch, so that has no mirror
                turns[name].append(
                    workers[name].submit(take_turn, *engine, options.questions, places, number > 0).result()
                )
                print(name, turns[name][-1], flush=True)

    count = len(batches)
    print("\n| Engine | Seconds a question | ms a row | Seconds alone | Peak MB |\n|---|---|---|---|---|")
    for name, own in turns.items():
        seconds, _, counts, peaks = np.array(own).T
        figures = [show(mean(seconds[:count] / BATCH)), show(ratio(1000 * seconds[:count], counts[:count]), 1)]
        print(f"| {name} | {' | '.join(figures)} | {show(mean(seconds[count:]))} | {peaks[0]:.0f} |")
    seconds, bare, _, _ = np.array(turns["GGUF"]).T
    for what, part in (("A batch", slice(1, count)), ("A question alone", slice(count, None))):
        print(f"{what} takes {show(ratio(seconds[part], bare[part]), 3)} times llama.cpp's own decoding.")


def rows(options: argparse.Namespace) -> None:
    """Time greedy decoding of more and more unrelated prompts at once, each of 16 random tokens with 16 new ones."""
    llm = load_llm(options.files[0], batch_size=256)
    params = SamplingParams(sampler="greedy", max_new_tokens=16, ignore_eos=True)
    print("| Rows | ms for a new token |\n|---|---|")
    for size in (8, 32, 64, 128, 256):
        times = []
        for _ in range(options.batches):
            prompts = [{"input_ids": row} for row in torch.randint(3, 1000, (size, 16)).tolist()]
            begin = time.process_time()
            llm.generate(prompts, params)
            times.append(1000 * (time.process_time() - begin) / (16 * size))
        print(f"| {size} | {show(mean(np.array(times)))} |", flush=True)


def agreement(options: argparse.Namespace) -> None:
    """torch in float32 scores the replies that each file gives."""
    reference = LLM(options.model)
    places = slice(options.compared)
    _, expected = answer(reference, options.questions, places)
    print("| File | Error of log p, mean | Largest | Replies that are torch's |\n|---|---|---|---|")
    for file in options.files:
        prompts, replies = answer(LLM(file), options.questions, places)
        scores = reference.backend.score([prompt.tokens for prompt in prompts], [reply.tokens for reply in replies])
        errors = np.abs(np.array([reply.log_p for reply in replies]) - scores)
        same = sum(ours.tokens == theirs.tokens for ours, theirs in zip(replies, expected, strict=True))
        print(
            f"| {Path(file).name} | {errors.mean():.2g} | {errors.max():.2g} | {same} of {len(replies)} |", flush=True
        )


def server(options: argparse.Namespace) -> None:
    """llama-server against the same file in this process, with the time of both client and server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [options.program, "--model", options.files[0], "--host", "127.0.0.1", "--port", port, "--threads", "1"]
    command += ["--cache-ram", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            connect = tenacity.Retrying(stop=tenacity.stop_after_attempt(10), reraise=True)
            remote = connect(LLM, f"http://127.0.0.1:{port}/v1", tokenizer=options.model)
            _compare(remote, LLM(options.files[0]), psutil.Process(process.pid), options)
        finally:
            process.terminate()


def _compare(remote: LLM, local: LLM, process: psutil.Process, options: argparse.Namespace) -> None:
    def clock() -> float:
        return time.process_time() + sum(process.cpu_times()[:2])

    _read(options.questions)
    warnings.simplefilter("ignore")  # of large bounds, which are printed
    print("| Sampler | Time a row, over the file's | `left_out`, mean | Largest |\n|---|---|---|---|")
    for params in (SEARCH, replace(SEARCH, sampler="myopic", temperature=0.7), replace(SEARCH, sampler="myopic")):
        costs = np.zeros((2, options.lone))
        bounds = []
        for number in range(options.lone):
            for own, llm in zip(costs, (remote, local), strict=True):
                begin = clock()
                _, [reply] = answer(llm, options.questions, slice(number, number + 1), params)
                own[number] = (clock() - begin) / reply.rows
                if llm is remote:
                    bounds.append(reply.left_out)
        label = remote.runner.resolve(params).label
        print(f"| {label} | {show(ratio(*costs), 1)} | {np.mean(bounds):.1g} | {max(bounds):.1g} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (speed, rows, agreement, server)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("questions", type=Path)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--program", default="llama-server")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="Of torch, for `speed`.")
    parser.add_argument("--compared", type=int, default=4, help="How many questions `agreement` asks.")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--lone", type=int, default=3, help="How many questions are asked one at a time.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts[options.part](options)


if __name__ == "__main__":
    main()
