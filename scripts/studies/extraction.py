"""Compare samplers under one JSON schema, on extracting a question's answer from a paragraph, and print a table.

The data is JSON Lines with `context`, `question` and `answers`, such as XQuAD's English part. A rerun goes on.
"""

import argparse
import json
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from keeping import once

from lhts_hf import LLM, SamplingParams
from lhts_hf.answers.texts import words
from lhts_hf.files import Json
from lhts_hf.tasks.intervals import difference

SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "minLength": 1}},
    "required": ["answer"],
    "additionalProperties": False,
}
PROMPT = (
    "{context}\n\nQuestion: {question}\n"
    'Copy the few words of the text that answer it. Reply only with JSON, as {{"answer": "..."}}.'
)
SAMPLERS = {
    "Masked greedy": SamplingParams(sampler="greedy"),
    "Vote of 4 at 0.5": SamplingParams(sampler="vote", temperature=0.5, marker="json"),
    "Beam search of 4": SamplingParams(sampler="beam"),
    "4 particles at T = 0.25, stepwise": SamplingParams(sampler="particles", long_horizon_temperature=0.25),
    "4 particles at T = 0.25, exact": SamplingParams(
        sampler="particles", long_horizon_temperature=0.25, length_policy="exact"
    ),
}


def _is_right(text: str, answers: list[str]) -> bool:
    try:
        return words(json.loads(text)["answer"]) in map(words, answers)
    except json.JSONDecodeError:  # it was cut off
        return False


def _measure(llm: LLM, rows: list[Json], max_new_tokens: int) -> Json:
    engine = llm.engine(spare_tokens=8192)  # the paragraphs are read once, for all samplers
    prompts = [llm.tokenize({"messages": [{"role": "user", "content": PROMPT.format(**row)}]}) for row in rows]
    results = {}
    for name, params in reversed(SAMPLERS.items()):  # greedy by itself would run as a batch, which keeps nothing
        params = replace(params, json_schema=SCHEMA, max_new_tokens=max_new_tokens, seed=0)
        results[name] = [
            {
                "context": row["context"],
                "text": reply.text,
                "right": _is_right(reply.text, row["answers"]),
                "cut_off": reply.finish_reason == "length",
                "tokens": len(reply.tokens),
                "rows": reply.rows,
            }
            for row, reply in zip(rows, llm.sample(prompts, params, engine=engine), strict=True)
        ]
    return results


def _print_table(parts: list[Json]) -> None:
    def column(name: str, key: str) -> np.ndarray:
        return np.array([item[key] for part in parts for item in part[name]])

    baseline = next(iter(SAMPLERS))
    groups = np.unique(column(baseline, "context"), return_inverse=True)[1]
    print(f"{len(groups)} questions on {groups.max() + 1} paragraphs\n")
    print("| Sampler | Exact match, % | Over masked greedy, 95% | Cut off, % | Tokens | Rows |\n" + "|---" * 6 + "|")
    for name in SAMPLERS:
        right = 100.0 * column(name, "right")
        gain = difference(right / 100, column(baseline, "right").astype(float), groups)
        shown = "" if name == baseline else "{value:+.1%} ({low:+.1%} to {high:+.1%})".format(**gain).replace("%", "")
        means = [100 * column(name, "cut_off").mean(), column(name, "tokens").mean(), column(name, "rows").mean()]
        print(f"| {name} | {right.mean():.1f} | {shown} | " + " | ".join(f"{mean:.0f}" for mean in means) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--paragraphs", type=int, default=40, help="All questions on the first so many are asked.")
    parser.add_argument("--max_new_tokens", type=int, default=32)
    parser.add_argument("--output_dir", type=Path, default=Path("extraction"))
    options = parser.parse_args()
    by_context = defaultdict(list)
    for row in map(json.loads, options.questions.read_text().splitlines()):
        by_context[row["context"]].append(row)
    paragraphs = list(by_context.values())[: options.paragraphs]
    options.output_dir.mkdir(parents=True, exist_ok=True)
    llm = LLM(options.model, dtype=options.dtype, batch_size=128)
    parts = []
    for begin in range(0, len(paragraphs), 4):
        rows = [row for paragraph in paragraphs[begin : begin + 4] for row in paragraph]
        parts.append(once(options.output_dir / f"{begin}.json", partial(_measure, llm, rows, options.max_new_tokens)))
        print(f"{len(parts) * 4} paragraphs, {time.process_time():.0f} s of CPU", flush=True)
    _print_table(parts)


if __name__ == "__main__":
    main()
