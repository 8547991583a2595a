"""What the search does to chat replies, and how long it takes: the figures of docs/search.md.

    python scripts/studies/search_costs.py chat PROMPTS
    python scripts/studies/search_costs.py time WORD_PROBLEMS

`chat` sets streamed replies of up to 128 tokens beside greedy decoding's. `time` sets batches of word problems beside
transformers' beam search of 4, in CPU seconds on one thread. Each batch is kept in --output, where the replies can be
read, and a second run does only what is missing.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from keeping import once
from precision import DTYPE
from scoreboard import GRANITE, TERSE_PROMPT

from lhts_hf import LLM, SamplingParams
from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.core.intervals import jackknife, mean, ratio, show
from lhts_hf.data.options import PromptOptions
from lhts_hf.data.question_files import read_questions
from lhts_hf.evaluation.metrics import repeats
from lhts_hf.files import Json
from lhts_hf.inference.replies import Prompt
from lhts_hf.model.prefix import pad_left

PROMPT = PromptOptions(chat=True, **TERSE_PROMPT)
CHAT_TOKENS = 128
PROBLEM_TOKENS = 96


def streamed(llm: LLM, prompts: Sequence[Prompt], sampler: str) -> list[Json]:
    """Each reply, with its worst lag: the most tokens that its drafts were ever ahead of its stream."""
    engine = llm.runner.engine()
    request = engine.add(prompts, SamplingParams(sampler=sampler, max_new_tokens=CHAT_TOKENS), streams=True)
    found: list[Json] = [{"prompt": llm.tokenizer.decode(prompt.tokens), "lag": 0} for prompt in prompts]
    steps = 0
    while engine.is_busy:
        steps += 1
        for update in engine.step():
            if update.error is not None:
                raise update.error
            if (reply := update.reply) is not None:
                found[update.index] |= {"text": reply.text, "tokens": reply.tokens, "rows": reply.rows}
                found[update.index] |= {"is_cut_off": reply.finish_reason == "length", "steps": steps}
        for own, final in zip(found, request.decoding.final, strict=True):
            own["lag"] = own["lag"] if "text" in own else max(own["lag"], steps - len(final))
    return found


def _columns(replies: list[Json]) -> dict[str, np.ndarray]:
    columns = {name: np.array([reply[name] for reply in replies], float) for name in ("rows", "lag", "is_cut_off")}
    columns["length"] = np.array([len(reply["tokens"]) for reply in replies], float)
    columns["repeated"], columns["grams"] = np.array([repeats(reply["tokens"], 4) for reply in replies], float).T
    return columns


def chat(llm: LLM, options: argparse.Namespace, folder: Path) -> None:
    prompts = llm.runner.ask(*read_questions(options.questions, PromptOptions(chat=True), limit=options.count))

    def both(batch: Sequence[Prompt]) -> Json:
        return {sampler: streamed(llm, batch, sampler) for sampler in ("greedy", "search")}

    begins = range(0, len(prompts), options.batch)
    batches = {begin: prompts[begin : begin + options.batch] for begin in begins}
    found = [once(folder / f"{begin}+{len(batch)}.json", partial(both, batch)) for begin, batch in batches.items()]
    greedy, search = (_columns([one for batch in found for one in batch[name]]) for name in ("greedy", "search"))

    print(f"| {len(prompts)} prompts | Greedy | Search | Difference |\n|---|---|---|---|")
    counts = [own[name] for own in (greedy, search) for name in ("repeated", "grams")]
    rep_4 = [ratio(*counts[:2]), ratio(*counts[2:]), jackknife(lambda a, b, c, d: c / d - a / b, *counts)]
    print(f"| rep-4 | {' | '.join(show(figure, 3) for figure in rep_4)} |")
    for title, name, scale in (("Cut off, %", "is_cut_off", 100), ("Length", "length", 1), ("Rows", "rows", 1)):
        columns = (greedy[name], search[name], search[name] - greedy[name])
        print(f"| {title} | {' | '.join(show(mean(scale * column), 1) for column in columns)} |")
    print(f"The search's length is {show(ratio(search['length'], greedy['length']))} times greedy decoding's.")
    median, ninth, worst = np.quantile(search["lag"], [0.5, 0.9, 1])
    print(f"A reply's worst lag, in tokens: mean {show(mean(search['lag']), 1)}, median {median:g}, ", end="")
    print(f"90th percentile {ninth:.0f}, largest {worst:g}.")


def _cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def timing(llm: LLM, options: argparse.Namespace, folder: Path) -> None:
    prompter, questions = read_questions(options.questions, PROMPT)
    prompts = llm.runner.ask(prompter, questions[:: max(1, len(questions) // options.count)][: options.count])
    stock = llm.backend.model.language_model  # type: ignore[attr-defined]

    def both(batch: Sequence[Prompt], length: int = PROBLEM_TOKENS) -> Json:
        ids, mask, _ = pad_left([prompt.tokens for prompt in batch], llm.backend.start_token_id)
        search = partial(llm.runner.sample, batch, SamplingParams(sampler="search", max_new_tokens=length))
        beams = partial(stock.generate, ids, attention_mask=mask, num_beams=4, do_sample=False, max_new_tokens=length)
        return {"search": _cpu_seconds(search), "beams": _cpu_seconds(beams)}

    both(prompts[:1], length=2)  # the first pass probes the network, and warms it up
    found = []
    for begin in range(0, len(prompts), options.batch):
        batch = prompts[begin : begin + options.batch]
        found.append(once(folder / f"{begin}+{len(batch)} of {len(prompts)}.json", partial(both, batch)))
        print(f"search {found[-1]['search']:.1f} s, beams {found[-1]['beams']:.1f} s", flush=True)
    seconds = (np.array([batch[name] for batch in found]) for name in ("search", "beams"))
    print(f"The search takes {show(ratio(*seconds))} of the time.")


def main() -> None:
    parts = {"chat": chat, "time": timing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--count", type=int, default=32, help="how many questions")
    parser.add_argument("--batch", type=int, default=8, help="how many questions are decoded at once")
    parser.add_argument("--output", type=Path, default=Path("outputs/search"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    reuse_freed_memory()
    llm = LLM(options.model, dtype=DTYPE, batch_size=4 * options.batch)
    folder = options.output / Path(options.model).name / f"{options.part}-{options.questions.parent.name}"
    folder.mkdir(parents=True, exist_ok=True)
    parts[options.part](llm, options, folder)


if __name__ == "__main__":
    main()
