"""Does training on a search's pools raise greedy accuracy? It trains on SVAMP, and measures on mawps.

The labelled control keeps only the right replies of each pool. The other run never sees an answer. DATA holds svamp
and mawps, each as a folder with questions.jsonl (question, answers). Run it again to continue after a stop.
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from keeping import once
from precision import DTYPE

from lhts_hf import LLM, SamplingParams
from lhts_hf.answers.marking import accuracy
from lhts_hf.cli import train
from lhts_hf.cli.machine import load_llm
from lhts_hf.core.intervals import mean, show
from lhts_hf.data.options import PromptOptions
from lhts_hf.data.question_files import read_questions
from lhts_hf.data.questions import Question
from lhts_hf.evaluation.metrics import repetition
from lhts_hf.files import Json, write_text
from lhts_hf.inference.replies import Prompt
from lhts_hf.training.checkpoint_files import list_checkpoints
from lhts_hf.training.pool_files import POOL, StoredPool, pool_cell

SCRIPTS = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT = PromptOptions(
    chat=True, system_prompt="Solve the problem in one line.", examples=str(SCRIPTS / "examples/worked_problems.csv")
)
GREEDY = SamplingParams(temperature=0, max_new_tokens=96)
TEACHER = SamplingParams(sampler="search", num_particles=4, long_horizon_temperature=0.4, max_new_tokens=64)
PIECE = 100  # questions in one file of results


def replies_to(llm: LLM, prompts: list[Prompt], params: SamplingParams) -> Json:
    start = time.process_time()
    replies = llm.sample(prompts, params, scores=False)
    rows = [
        {
            "tokens": reply.tokens,
            "text": reply.text,
            "texts": [member.text for member in reply.pool],
            POOL: pool_cell(llm, prompt, params, reply),
        }
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    return {"rows": rows, "seconds": time.process_time() - start}


def ask(
    model: str, source: Path, count: int, params: SamplingParams, folder: Path
) -> tuple[list[Question], list[Json]]:
    """The first `count` questions, and the model's replies to them, which are kept in `folder`."""
    prompter, questions = read_questions(source, PROMPT, limit=count, needs_answers=True)
    paths = {begin: folder / f"{begin:04}.json" for begin in range(0, len(questions), PIECE)}
    if not all(path.exists() for path in paths.values()):
        llm = load_llm(model, dtype=DTYPE, batch_size=PIECE * params.branches)
        for begin, path in paths.items():
            once(path, partial(replies_to, llm, llm.ask(prompter, questions[begin : begin + PIECE]), params))
    pieces = [json.loads(path.read_bytes()) for path in paths.values()]
    print(f"{folder.name}: {sum(piece['seconds'] for piece in pieces) / 60:.1f} CPU minutes", flush=True)
    return questions, [row for piece in pieces for row in piece["rows"]]


def only_right(row: Json, question: Question) -> str | None:
    """The pool of a row without its wrong replies, or None if that leaves none."""
    pool = StoredPool.loads(row[POOL], question.where)
    marks = accuracy(row["texts"], [question] * len(row["texts"]), in_sentences=True)
    weights = np.multiply(pool.weights, marks)
    if not weights.any():
        return None
    replies = [reply for reply, weight in zip(pool.replies, weights, strict=True) if weight]
    return replace(pool, replies=replies, weights=(weights[weights > 0] / weights.sum()).tolist()).dumps()


def train_on(pools: Sequence[str | None], folder: Path, flags: list[str]) -> None:
    if not (folder / "config.json").exists():
        path = folder.with_suffix(".jsonl")
        write_text(path, "".join(json.dumps({POOL: pool}) + "\n" for pool in pools if pool))
        places = ["--dataset", str(path), "--output_dir", str(folder), "--dtype", DTYPE]
        resuming = ["--resume_from_checkpoint", str(bool(list_checkpoints(folder)))]
        train.run(["--config", str(SCRIPTS / "recipes/word_problems.yaml"), *places, *resuming, *flags])


def marks_of(questions: list[Question], rows: list[Json]) -> np.ndarray:
    return 100 * np.array(accuracy([row["text"] for row in rows], questions, in_sentences=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `lhts train`.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="*", choices=["labelled", "unlabelled"], default=["labelled", "unlabelled"])
    parser.add_argument("--trained_on", type=int, default=700, help="How many SVAMP problems.")
    parser.add_argument("--measured_on", type=int, default=600, help="How many mawps problems.")
    parser.add_argument("--output", type=Path, default=Path("outputs/word_problems"))
    options, flags = parser.parse_known_args()
    folder = options.output
    svamp, mawps = (options.data / name / "questions.jsonl" for name in ("svamp", "mawps"))
    problems, taught = ask(MODEL, svamp, options.trained_on, TEACHER, folder / "pools")
    pools = {
        "labelled": [only_right(row, problem) for row, problem in zip(taught, problems, strict=True)],
        "unlabelled": [row[POOL] for row in taught],
    }
    has_right = sum(pool is not None for pool in pools["labelled"])
    print(
        f"The teacher is right on {show(mean(marks_of(problems, taught)), 1)}%. {has_right} pools hold a right reply."
    )

    questions, replies = ask(MODEL, mawps, options.measured_on, GREEDY, folder / "base replies")
    base = marks_of(questions, replies)
    for name in ["base", *options.runs]:
        if name != "base":
            train_on(pools[name], folder / name, flags)
            replies = ask(str(folder / name), mawps, options.measured_on, GREEDY, folder / f"{name} replies")[1]
        marks = marks_of(questions, replies)
        tokens = [reply["tokens"] for reply in replies]
        cells = [show(mean(column), 1) for column in (marks, marks - base, np.array([len(own) for own in tokens]))]
        print(f"| {name} | {' | '.join(cells)} | {repetition(tokens, 4):.3f} |", flush=True)


if __name__ == "__main__":
    main()
