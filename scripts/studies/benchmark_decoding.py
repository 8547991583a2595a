"""The speed of decoding beside stock `generate`, as ratios of CPU time within one run, on one thread.

`chat` and `long_chat` run SmolLM2-135M-Instruct. `long_prompt` and `wide_batch` run a tiny random model, where
attention and bookkeeping are most of the work. Those that measure memory need Linux.
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from lhts_hf import LLM, LHTSForCausalLM, SamplingParams
from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.core.intervals import mean
from lhts_hf.hf.backend import TorchBackend
from lhts_hf.model.prefix import pad_left

ROOT = Path(__file__).parents[2]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASE = ROOT / "model_cards/lhts-smollm2-135m-instruct"
TOPICS = ["the sky", "a whale", "the old town of Prague", "rain", "a prime number", "bread", "chess", "the Moon"]
REQUESTS = ["Tell me about", "Describe", "Write a poem on", "What is", "Explain", "Draw", "List facts on", "Praise"]
Call = Callable[[], object]


def cpu_seconds(call: Call) -> float:
    torch.manual_seed(0)
    start = time.process_time()
    call()
    return time.process_time() - start


def print_ratio(name: str, own: Callable[[], float], other: Callable[[], float], rounds: int, unit: str = "s") -> None:
    """The two take turns, after one round that warms up."""
    times = np.array([(own(), other()) for _ in range(rounds + 1)])[1:]
    found = mean(times[:, 0] / times[:, 1])
    assert found is not None
    print(f"| {name} | {found['value']:.2f} ± {found['high'] - found['value']:.2f} | {times.mean(0).round(2)} {unit} |")


def stock_call(network: Any, prompts: list[list[int]], new_tokens: int, **settings: Any) -> Call:
    ids, mask, _ = pad_left(prompts, None)
    settings = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0} | settings
    return partial(network.generate, ids, attention_mask=mask, **settings)


def llm_call(llm: LLM, prompts: list[list[int]], new_tokens: int, sampler: str = "greedy", **settings: Any) -> Call:
    params = SamplingParams(sampler=sampler, max_new_tokens=new_tokens, ignore_eos=True, seed=0, **settings)
    return partial(llm.generate, [{"input_ids": prompt} for prompt in prompts], params)


def model_of(llm: LLM) -> LHTSForCausalLM:
    assert isinstance(llm.backend, TorchBackend)
    return llm.backend.model


def no_reward(text: str, finished: bool) -> float:
    return 0.0


def chat(options: argparse.Namespace) -> None:
    """Time replies of 48 tokens to one chat, and of 24 tokens to each of 64."""
    network = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=options.dtype)
    base, trained = (LLM(name, dtype=options.dtype, batch_size=64) for name in (CHAT_MODEL, str(RELEASE)))
    chats = [[{"role": "user", "content": f"{request} {topic}."}] for request in REQUESTS for topic in TOPICS]
    many = [base.runner.tokenize({"prompt": turns}).tokens for turns in chats]
    one = (many[:1], 48)
    sampling: dict[str, Any] = {"do_sample": True, "top_k": 0}
    stock_sample = stock_call(network, *one, temperature=0.5, **sampling)
    pairs = {
        "Greedy, 1 chat, `LLM`": (llm_call(base, *one), stock_call(network, *one)),
        "Greedy, 1 chat, `generate`": (stock_call(model_of(base), *one), stock_call(network, *one)),
        "Greedy, 64 chats, `LLM`": (llm_call(base, many, 24), stock_call(network, many, 24)),
        "The chat release, `LLM`": (llm_call(trained, *one, "model"), stock_sample),
        "The chat release, `generate`": (stock_call(model_of(trained), *one, **sampling), stock_sample),
        "4 particles, to one sample": (llm_call(base, *one, "particles"), llm_call(base, *one, "myopic")),
    }
    for sampler in ("search", "particles"):
        calls = (llm_call(base, *one, sampler, reward=no_reward), llm_call(base, *one, sampler))
        pairs[f"A reward of 0, to none, {sampler}"] = calls
    for name, calls in pairs.items():
        if options.only in name:
            own, other = (partial(cpu_seconds, call) for call in calls)
            print_ratio(name, own, other, options.rounds)


@cache
def chat_model(dtype: str) -> LLM:
    return LLM(CHAT_MODEL, dtype=dtype)


def chat_calls(dtype: str, lengths: list[int], new_tokens: int) -> list[Call]:
    llm = chat_model(dtype)
    prompts = [torch.randint(3, 40_000, (length,), generator=torch.manual_seed(0)).tolist() for length in lengths]
    return [llm_call(llm, prompts, new_tokens), stock_call(model_of(llm).language_model, prompts, new_tokens)]


def tiny_calls(lengths: list[int], new_tokens: int) -> list[Call]:
    """Return calls of `LLM` and of stock `generate`, which decode greedily after random prompts of these lengths."""
    torch.manual_seed(0)
    heads: dict[str, Any] = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32768}
    config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=128, num_hidden_layers=2, **heads)
    network = AutoModelForCausalLM.from_config(config).eval()
    words = Tokenizer(WordLevel({str(token): token for token in range(256)}))
    llm = LLM(network, tokenizer=PreTrainedTokenizerFast(tokenizer_object=words), batch_size=len(lengths))
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in lengths]
    return [llm_call(llm, prompts, new_tokens), stock_call(network, prompts, new_tokens)]


def added_megabytes(calls: Callable[[list[int], int], list[Call]], which: int, length: int) -> int:
    """Return how much one of `calls` adds to the peak memory of this process, after a short prompt."""
    calls([64], 8)[which]()
    call = calls([length], 8)[which]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    call()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def one_long_prompt(calls: Callable[[list[int], int], list[Call]], length: int, rounds: int) -> None:
    for which, name in enumerate(("LLM", "stock")):
        with multiprocessing.get_context("fork").Pool(1) as fresh:
            print(f"{name} adds {fresh.apply(added_megabytes, (calls, which, length))} MB at its peak.")
    own, stock = (partial(cpu_seconds, call) for call in calls([length], 8))
    print_ratio(f"{length:,} tokens", own, stock, rounds)


def long_prompt(options: argparse.Namespace) -> None:
    one_long_prompt(tiny_calls, 30_000, options.rounds)


def long_chat(options: argparse.Namespace) -> None:
    one_long_prompt(partial(chat_calls, options.dtype), 4000, options.rounds)


def wide_batch(options: argparse.Namespace) -> None:
    """Print microseconds for a new token. Prompts of one length run as a batch, and uneven ones as a tree."""
    for name, lengths in (("even", [64]), ("uneven", [16, 48, 80, 112])):
        for rows in (1, 8, 32, 64, 128, 256):
            own, stock = (partial(microseconds, call, rows * 32) for call in tiny_calls((lengths * rows)[:rows], 32))
            print_ratio(f"{rows} {name}", own, stock, options.rounds, "µs")


def microseconds(call: Call, tokens: int) -> float:
    return cpu_seconds(call) * 1e6 / tokens


def main() -> None:
    parts = {part.__name__: part for part in (chat, long_chat, long_prompt, wide_batch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--dtype", default="float32", help="The precision of SmolLM2.")
    parser.add_argument("--only", default="", help="Run only the rows of `chat` whose names hold this text.")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    reuse_freed_memory()
    warnings.simplefilter("ignore")
    parts[options.part](options)


if __name__ == "__main__":
    main()
