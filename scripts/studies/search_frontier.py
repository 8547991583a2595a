"""Accuracy against cost for every untrained sampler: the figures of docs/results/accuracy.md.

DATA holds mawps and svamp, each as a folder with questions.jsonl (question, answers). `sample` adds replies to those
that are stored, and `time` measures each setting alone. frontier_report.py prints the tables.

All settings run for real, side by side in one engine. Its tree runs a prefix once however many of them reach it.
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
from precision import DTYPE
from torch import Tensor

from lhts_hf import LLM, SamplingParams
from lhts_hf.cli.machine import load_llm
from lhts_hf.data.options import PromptOptions
from lhts_hf.data.question_files import read_questions
from lhts_hf.files import Json, write_text
from lhts_hf.inference.engine import Request
from lhts_hf.inference.replies import Prompt, Reply
from lhts_hf.lm.particles_method import Particles
from lhts_hf.lm.particles_search import ParticleSearch
from lhts_hf.lm.particles_summary import Summary
from lhts_hf.lm.sampling_params import SAMPLERS

EXAMPLES = Path(__file__).parents[1] / "examples/worked_problems.csv"
PROMPT = PromptOptions(chat=True, system_prompt="Solve the problem in one line.", examples=str(EXAMPLES))
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PIECE = 100  # questions in one file of replies
GROUP = 34  # questions that join the engine together
MERGED_TOKENS = 4


@dataclass
class MergingSearch(ParticleSearch):
    """A search in which prefixes with the same last tokens share one slot, and add their weights."""

    def advance(self, state: Particles, summary: Summary, uniforms: Tensor) -> tuple[Particles, Tensor]:
        state, parents = super().advance(state, summary, uniforms)
        live = state.live
        last = live.tokens[..., -MERGED_TOKENS:]
        alike = live.log_weights[:, None].masked_fill((last[:, :, None] != last[:, None]).any(3), -torch.inf)
        leads = live.filled & (alike.argmax(2) == torch.arange(self.branches))
        return state._replace(live=live._replace(log_weights=alike.logsumexp(2)).only(leads)), parents


SAMPLERS["merging"] = SAMPLERS["search"]._replace(
    label="merging search of {K} at T = {T:g}",
    method=lambda params, rules: MergingSearch(params.branches, rules, params.neutral_repeats or 0),
)


def setting(sampler: str, size: int | None = None, long_horizon: float | None = None, t: float = 1) -> SamplingParams:
    own = SamplingParams(sampler=sampler, num_particles=size, long_horizon_temperature=long_horizon, temperature=t)
    return replace(own, max_new_tokens=96, seed=0, marker="number").resolved()


FEW = [setting("beam", 4), setting("search", 4, 0.3), setting("greedy")]
MAIN = [setting("beam", 2), setting("search", 4, 0.1), setting("search", 4, 0.2), setting("particles", 4, 0.25), *FEW]
WIDE = [  # these leave the others' tree, and so cost as much again
    setting("vote", 4, t=0.7),
    setting("particle_vote", 4, 0.5),
    setting("merging", 4, 0.3),
    setting("myopic", t=0.3),
    setting("search", 2, 0.3),
    setting("search", 8, 0.3),
]
SETTINGS = {"few": FEW, "main": MAIN, "all": WIDE + MAIN}


class Problem(NamedTuple):
    source: str
    question: str
    answers: list[str]
    row: Json


def read_problems(data: Path) -> list[Problem]:
    """The two sets' questions by turns, each asked once."""
    sets = []
    for name in ("mawps", "svamp"):
        prompter, questions = read_questions(data / name / "questions.jsonl", PROMPT, needs_answers=True)
        sets.append([Problem(name, str(own.text), own.answers, prompter.row(own)) for own in questions])
    mixed = [problem for turn in zip_longest(*sets) for problem in turn if problem is not None]
    return list({problem.question: problem for problem in mixed}.values())


def _stored(reply: Reply) -> Json:
    own = {"text": reply.text, "tokens": reply.tokens, "log_p": reply.log_p, "weight": reply.weight}
    return own | ({"rows": reply.rows, "pool": [_stored(member) for member in reply.pool]} if reply.pool else {})


def side_by_side(llm: LLM, prompts: list[Prompt], settings: Sequence[SamplingParams]) -> list[dict[str, Json]]:
    """Each prompt's reply under each setting. A group joins once most of those before it have ended."""
    engine = llm.engine()
    found: list[dict[str, Json]] = [{} for _ in prompts]
    firsts: dict[Request, int] = {}
    begin = 0
    unfinished = 0
    while begin < len(prompts) or engine.is_busy:
        if begin < len(prompts) and unfinished <= GROUP * len(settings):
            group = prompts[begin : begin + GROUP]
            firsts |= {engine.add(group, params): begin for params in settings}
            unfinished += len(group) * len(settings)
            begin += GROUP
        for update in engine.step():
            if update.error is not None:
                raise update.error
            if update.reply is not None:
                found[firsts[update.request] + update.index][update.request.params.label] = _stored(update.reply)
                unfinished -= 1
    return found


def sample(llm: LLM, problems: list[Problem], first: int, folder: Path, settings: Sequence[SamplingParams]) -> None:
    for begin in range(first, len(problems), PIECE):
        path = folder / f"replies-{begin:04}.json"
        own = problems[begin : begin + PIECE]
        rows = json.loads(path.read_bytes()) if path.exists() else [one._asdict() | {"replies": {}} for one in own]
        if missing := [params for params in settings if params.label not in rows[0]["replies"]]:
            # Autocast keeps a copy of the weights in the layout that is quickest.
            with torch.autocast("cpu", enabled=DTYPE == "bfloat16"):
                found = side_by_side(llm, [llm.tokenize(problem.row) for problem in own], missing)
            for row, replies in zip(rows, found, strict=True):
                row["replies"] |= replies
            write_text(path, json.dumps(rows))


def measure_seconds(llm: LLM, problems: list[Problem], folder: Path, settings: Sequence[SamplingParams]) -> None:
    """CPU seconds a question, with each setting alone and all of `problems` as one batch."""
    path = folder / "seconds.json"
    found = json.loads(path.read_bytes()) if path.exists() else {}
    prompts = [llm.tokenize(problem.row) for problem in problems]
    for params in settings:
        if params.label not in found:
            llm.batch_size = len(prompts) * params.branches
            start = time.process_time()
            llm.sample(prompts, params)
            found[params.label] = (time.process_time() - start) / len(prompts)
            write_text(path, json.dumps(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["sample", "time"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--settings", choices=list(SETTINGS), default="main")
    parser.add_argument("--first", type=int, default=0, help="the question to begin at")
    parser.add_argument("--count", type=int, default=1000, help="how many questions")
    parser.add_argument("--output", type=Path, default=Path("outputs/frontier"))
    options = parser.parse_args()
    folder = options.output / Path(options.model).name
    folder.mkdir(parents=True, exist_ok=True)
    problems = read_problems(options.data)[: options.count]
    llm = load_llm(options.model, dtype=DTYPE)
    if options.step == "sample":
        sample(llm, problems, options.first, folder, SETTINGS[options.settings])
    else:
        measure_seconds(llm, problems, folder, SETTINGS[options.settings])


if __name__ == "__main__":
    main()
