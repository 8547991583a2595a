"""Can greedy decoding learn what the search finds? Train only at the forks of the search's trees, and measure accuracy.

A question's tree holds the search's ended replies and the greedy one. At a fork, each branch's advantage is the best
worth that lies beyond its first token. The loss is that of siblings, so everywhere else q is held to myopic
temperature. DATA is as in scoreboard.py. Each stage is kept in the output folder, and a rerun does what is missing.

It trains on SVAMP alone. Many of SVAMP's problems are variants of each other, so MAWPS is the cleaner test.
"""

import argparse
import json
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from keeping import once
from peft import LoraConfig
from precision import DTYPE
from scoreboard import GRANITE, TERSE_PROMPT, read_rows, word_problems
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from lhts_hf import LLM, LHTSForCausalLM, SamplingParams, evaluate_task
from lhts_hf.backends.torch.trees import tree_hidden_states
from lhts_hf.cli.machine import load_llm
from lhts_hf.core.chunked_loss import Bonuses, Distribution, chunked_loss
from lhts_hf.data.options import PromptOptions
from lhts_hf.data.question_files import read_questions
from lhts_hf.files import Json, write_text
from lhts_hf.model.policy import Policy
from lhts_hf.sampling.search import REPEAT_PENALTY, History
from lhts_hf.tasks.intervals import difference, share
from lhts_hf.tasks.verdict import percent, points
from lhts_hf.training.model_setup import prepare_model

HELD_OUT = 600
T = 0.5
BONUS = 0.6  # The scoreboard picks this one for the model and the task.
LENGTH = 96
PART = 96  # Trees are kept for this many questions at a time.
BATCH = 8
BRANCHES = 5  # This is the most that a fork can have: the search's four, and the greedy one.


def worth(prompt: list[int], tokens: list[int], log_p: float) -> float:
    """What the search would make of this reply."""
    history = History.of_prompt(prompt, 2, 4)
    for token in tokens:
        log_p -= REPEAT_PENALTY * (token in history.long.followers())
        history = history.extended(token)
    return log_p + BONUS * history.new_tokens


def grow_trees(llm: LLM, file: Path, begin: int) -> Json:
    """Return a part of the questions' prompts, each with its replies and their worths. The greedy reply is first."""
    start = time.process_time()
    prompter, questions = read_questions(str(file), PromptOptions(chat=True, **TERSE_PROMPT))
    prompts = llm.runner.ask(prompter, questions[begin : begin + PART])
    greedy = llm.runner.sample(prompts, SamplingParams(sampler="greedy", max_new_tokens=LENGTH))
    found = llm.runner.sample(prompts, SamplingParams(sampler="search", length_bonus=BONUS, max_new_tokens=LENGTH))
    trees = []
    for prompt, first, best in zip(prompts, greedy, found, strict=True):
        log_probs = {tuple(reply.tokens): reply.log_p or 0.0 for reply in (first, *best.pool)}
        worths = [worth(prompt.tokens, [*tokens], log_p) for tokens, log_p in log_probs.items()]
        trees.append({"prompt": prompt.tokens, "replies": [*log_probs], "worths": worths})
    return {"trees": trees, "seconds": time.process_time() - start}


def loss_of(p: Policy, q: Policy, trees: list[Json]) -> Tensor:
    """Return the mean over the trees' distinct prefixes of KL(q || m) - sum_k q(k) A_k."""
    leaves = sorted(
        (tree["prompt"] + reply, len(tree["prompt"]), own)
        for tree in trees
        for reply, own in zip(tree["replies"], tree["worths"], strict=True)
    )
    inputs = [tokens[:-1] for tokens, _, _ in leaves]
    with torch.no_grad():
        base, places = tree_hidden_states(p, inputs, [T] * len(inputs))
    best: dict[int, dict[int, float]] = defaultdict(dict)  # by the prefix's place, and then by the next token
    for (tokens, begin, own), path in zip(leaves, places, strict=True):
        for place, token in zip(path[begin - 1 :].tolist(), tokens[begin:], strict=True):
            best[place][token] = max(own, best[place].get(token, own))

    tokens_table = torch.zeros(len(best), BRANCHES, dtype=torch.long)
    advantages = torch.zeros(len(best), BRANCHES)
    forks = [(row, place) for row, place in enumerate(best) if len(best[place]) > 1]
    log_p = p.head(base[[place for _, place in forks]]).log_softmax(-1)
    for (row, place), own_log_p in zip(forks, log_p, strict=True):
        branches = torch.tensor([*best[place]])
        beyond = (torch.tensor([*best[place].values()]) - own_log_p[branches]) / T
        tokens_table[row, : len(branches)] = branches
        advantages[row, : len(branches)] = beyond - (own_log_p[branches] / T).softmax(0) @ beyond

    hidden = tree_hidden_states(q, inputs, [T] * len(inputs))[0]
    ones = torch.ones(len(best))
    student, teacher = (Distribution(p.head, states[[*best]], ones / T) for states in (hidden, base))
    terms: Json = {"teacher_weight": 0, "kl_beta": 0, "reverse_kl": True, "bonuses": Bonuses(tokens_table, advantages)}
    return chunked_loss(
        student, teacher, [], tokens_table[:, 0], 0 * ones, ones / len(best), chunk_size=128, **terms
    ).total


def train(trees: list[Json], rate: float, folder: Path) -> Json:
    start = time.process_time()
    model = LHTSForCausalLM.from_base(GRANITE, dtype=DTYPE)
    prepare_model(model, None, LoraConfig(r=16, lora_alpha=64, target_modules="all-linear"), lookahead_rank=0)
    model.config.trained_temperatures = [T, T]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0)
    batches = torch.randperm(len(trees)).split(BATCH)
    schedule = get_linear_schedule_with_warmup(optimizer, 4, len(batches))
    with torch.autocast("cpu", enabled=DTYPE == "bfloat16", cache_enabled=False):
        p = model.reference()
        for rows in batches:
            loss = loss_of(p, model.policy(), [trees[row] for row in rows])
            loss.backward()
            print(f"loss {loss.item():.4f}", flush=True)
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
    return {"seconds": time.process_time() - start}


def measure(name: str, sampler: str, questions: list[Json]) -> Json:
    settings: Json = {"long_horizon_temperature": T} if sampler == "model_greedy" else {}
    settings |= {"chat": True, "marker": "number", "max_new_tokens": LENGTH, "num_picking": 0, **TERSE_PROMPT}
    result = evaluate_task(load_llm(name, dtype=DTYPE, batch_size=100), questions, samplers=[sampler], **settings)
    return {
        "scores": [item["replies"][sampler]["score"] for item in result.items],
        "groups": [item["group"] for item in result.items],
        **{name: result.data["figures"][name][sampler]["value"] for name in ("length", "repetition_4")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rate", type=float, default=4e-5, help="At 2.5e-4 the loss is ten times as high.")
    parser.add_argument("--output", type=Path, default=Path("outputs/train_at_forks"))
    options = parser.parse_args()
    folder = options.output
    problems = word_problems(options.data)
    svamp = {row["question"] for row in read_rows(options.data / "svamp/questions.jsonl")}
    training = [row for row in problems[HELD_OUT:] if row["question"] in svamp]
    file = folder / "training.jsonl"
    write_text(file, "".join(json.dumps(row) + "\n" for row in training))
    llm = load_llm(GRANITE, dtype=DTYPE, batch_size=192)
    beginnings = range(0, len(training), PART)
    parts = [once(folder / f"trees {begin}.json", partial(grow_trees, llm, file, begin)) for begin in beginnings]
    del llm
    trees = [tree for part in parts for tree in part["trees"]]
    name = f"model at {options.rate:g}"
    parts.append(once(folder / f"{name}.json", partial(train, trees, options.rate, folder / name)))
    before = once(folder / "greedy.json", partial(measure, GRANITE, "greedy", problems[:HELD_OUT]))
    job = partial(measure, str(folder / name), "model_greedy", problems[:HELD_OUT])
    after = once(folder / f"{name}, greedy.json", job)

    changed = sum(np.argmax(tree["worths"]) > 0 for tree in trees)
    minutes = sum(part["seconds"] for part in parts) / 60
    print(f"{len(trees)} trees, in {changed} of which the best reply is not the greedy one. {minutes:.0f} minutes.")
    is_svamp = np.array([row["question"] in svamp for row in problems[:HELD_OUT]])
    for title, rows in {"All": np.ones_like(is_svamp), "MAWPS": ~is_svamp, "SVAMP": is_svamp}.items():
        base, trained = (np.array(own["scores"])[rows] for own in (before, after))
        own_groups = np.unique(np.array(before["groups"])[rows], return_inverse=True)[1]
        shares = " | ".join(percent(dict(share(scores, own_groups))) for scores in (base, trained))
        print(f"| {title}, {rows.sum()} | {shares} | {points(dict(difference(trained, base, own_groups)))} |")
    for figure in ("length", "repetition_4"):
        print(f"| {figure} | {before[figure]:.3f} | {after[figure]:.3f} | |")


if __name__ == "__main__":
    main()
