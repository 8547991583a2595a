"""Measure whether a reward pays more inside the search than it does in choosing the best of several samples.

There are two jobs. "sums" asks word problems under a reward that checks a reply's own sums and sees no answers. "rules"
asks chat prompts under rules that code can check as the text grows, and its score is the share of replies that keep
them all. The samples' temperature is picked on other questions than those that are reported.

DATA is the scoreboard's folder, and also holds chat/validation.jsonl and chat/train.jsonl, whose rows have one user's
message each. Every reply is kept in `--output`, so the same command goes on with a stopped run. It writes each job's
results and page there, and prints its table.
"""

import argparse
import math
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scoreboard
import torch
from precision import DTYPE

from lhts_hf import LLM, SamplingParams, evaluate_task
from lhts_hf.answers.own_markers import load_function
from lhts_hf.cli.machine import load_llm
from lhts_hf.core.intervals import mean, show
from lhts_hf.files import Json, write_text
from lhts_hf.sampling.search import DEFAULT_LENGTH_BONUS
from lhts_hf.tasks.intervals import difference
from lhts_hf.tasks.verdict import percent, points

CHECK_SUMS = f"{scoreboard.ROOT}/scripts/examples/check_sums.py:reward"
FOLLOW_RULES = f"{scoreboard.ROOT}/scripts/examples/follow_rules.py:reward"
BATCH = 200  # rows
MYOPIC_TEMPERATURES = [0.3, 0.7, 1.0]
FORBIDDEN = (["the"], ["is", "are"], ["and"], ["you", "it"])
WORD_LIMITS = (12, 20, 30)  # A reply needs half as many, or the required word alone would keep all the rules.
REQUIRED = ("because", "example", "also", "simple", "often")
RULES_PROMPT = (
    '{question}\n\nAnswer in {min_words} to {max_words} words. Use the word "{required}". '
    "Use no word that begins with any of these: {forbidden}."
)


def requests_with_rules(data: Path) -> list[Json]:
    """Give each chat request forbidden words, a word limit and a required word, in turn."""
    chats = [row for name in ("validation", "train") for row in scoreboard.read_rows(data / f"chat/{name}.jsonl")]
    return [
        {"question": chat["messages"][0]["content"], "answer": required}
        | {"forbidden": forbidden, "min_words": limit // 2, "max_words": limit, "required": required}
        for chat, forbidden, limit, required in zip(chats, cycle(FORBIDDEN), cycle(WORD_LIMITS), cycle(REQUIRED))
    ]


def keeps_rules(reply: str, answers: list[str], row: Json) -> bool:
    return load_function(FOLLOW_RULES)(reply, True, row) > -math.inf


class RewardJob(NamedTuple):
    """A set of questions, the reward that guides their replies, and how they are asked and marked."""

    model: str
    read: Callable[[Path], list[Json]]
    reward: str
    most_samples: int  # enough to cost more rows than the search
    options: Json  # for `evaluate_task`


JOBS = {
    "sums": RewardJob(
        scoreboard.SMOL, scoreboard.word_problems, CHECK_SUMS, 5, dict(scoreboard.BENCHMARKS["terse"].options)
    ),
    "rules": RewardJob(
        scoreboard.GRANITE,
        requests_with_rules,
        FOLLOW_RULES,
        7,
        {"template": RULES_PROMPT, "marker": keeps_rules, "max_new_tokens": 64},
    ),
}


def measure(llm: LLM, name: str, options: argparse.Namespace) -> tuple[Json, Json]:
    """Run one job. Return the results of all samplers under the reward, and those of the search without it."""
    job = JOBS[name]
    rows = job.read(options.data)[: options.reported + options.picking]
    common = {"chat": True, "num_picking": options.picking, "clock": time.process_time, **job.options}
    common["length_bonus"] = DEFAULT_LENGTH_BONUS
    rewarded = {**common, "reward": job.reward, "progress_file": options.output / f"{name}.progress.jsonl"}
    tuned = evaluate_task(
        llm,
        rows,
        samplers="likeliest",
        num_particles=job.most_samples,
        myopic_temperature=MYOPIC_TEMPERATURES,
        **rewarded,
    )
    # Every smaller K takes the first of the samples that were just drawn, so these cost nothing more.
    best_of = [
        SamplingParams(sampler="likeliest", num_particles=size, temperature=tuned.best.temperature)
        for size in range(2, job.most_samples + 1)
    ]
    guided = evaluate_task(llm, rows, samplers=["greedy", "search", *best_of], **rewarded)
    guided.save(options.output / f"{name}.json", overwrite=True)
    progress = options.output / f"{name}.plain.progress.jsonl"
    return guided.data, evaluate_task(llm, rows, samplers="search", progress_file=progress, **common).data


def rival_at_equal_rows(results: Json) -> str:
    """Return the key of the fewest samples that cost at least the search's rows, or else of the most samples."""
    rows = {key: figure["value"] for key, figure in results["figures"]["rows"].items()}
    keys = [key for key, own in results["samplers"].items() if own["sampler"] == "likeliest"]
    return next((key for key in keys if rows[key] >= rows["search"]), keys[-1])


def _per_question(results: Json, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a sampler's score and its log p a token on each question."""
    replies = [item["replies"][key] for item in results["items"]]
    return np.array([own["score"] for own in replies]), np.array([own["log_p"] / own["length"] for own in replies])


def table(guided: Json, plain: Json) -> str:
    """Tabulate every sampler, with its paired differences from the best of several samples at equal rows."""
    rival = rival_at_equal_rows(guided)
    rival_scores, rival_log_probs = _per_question(guided, rival)
    groups = np.array([item["group"] for item in guided["items"]])
    lines = [["", "Score", "Over the rival", "log p a token, over the rival"]]
    lines[0] += ["Rows", "CPU seconds", "Length", "rep-4", "Cut off"]
    for results, key in [*((guided, key) for key in guided["samplers"]), (plain, "search")]:
        label = results["samplers"][key]["label"] + (", with no reward" if results is plain else "")
        scores, log_probs = _per_question(results, key)
        gaps = [points(dict(difference(scores, rival_scores, groups))), show(mean(log_probs - rival_log_probs), 3)]
        if key == rival:
            label, gaps = f"{label} (the rival)", ["", ""]
        figures = [(results["figures"][name][key], style) for name, style in scoreboard.FIGURES.items()]
        costs = [format(figure["value"], style) if figure else "n/a" for figure, style in figures]
        lines.append([label, percent(results["figures"]["accuracy"][key]), *gaps, *costs])
    added = difference(_per_question(guided, "search")[0], _per_question(plain, "search")[0], groups)
    return f"{scoreboard.markdown_table(lines)}\n\nThe reward adds {points(dict(added))} points to the search."


def run(options: argparse.Namespace) -> None:
    for name in options.jobs:
        llm = load_llm(options.model or JOBS[name].model, dtype=DTYPE, batch_size=BATCH)
        guided, plain = measure(llm, name, options)
        setting = f"{guided['settings']['model']} on {guided['size']} questions, with 95% intervals."
        text = f"### {name}\n\n{setting}\n\n{table(guided, plain)}\n"
        write_text(options.output / f"{name}.md", text)
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="A model for all jobs, in place of each one's own.")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--reported", type=int, default=scoreboard.REPORTED, help="How many questions to report on.")
    parser.add_argument("--picking", type=int, default=scoreboard.PICKING, help="How many more to pick settings on.")
    parser.add_argument("--output", type=Path, default=Path("outputs/rewards"), help="Where the replies are kept.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    run(options)


if __name__ == "__main__":
    main()
