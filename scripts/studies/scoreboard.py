"""The scoreboard of docs/results/accuracy.md: the search against its rivals, for each model and task.

`run DATA` measures the cells that have no summary in docs/results/scoreboard, and writes one for each. It keeps every
reply in `--output`, so a stopped run goes on, and `--again` marks them anew without running a model. `page` writes the
tables from those summaries. DATA holds svamp, mawps, xquad and e2e, each a folder with questions.jsonl, and also
e2e/schema.json and gsm8k/train_short.jsonl. The page describes their columns.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from precision import DTYPE

from lhts_hf import LLM, evaluate_task
from lhts_hf.answers.objects import read_json
from lhts_hf.answers.texts import words
from lhts_hf.cli.machine import load_llm
from lhts_hf.files import Json, write_text
from lhts_hf.sampling.search import DEFAULT_LENGTH_BONUS
from lhts_hf.tasks.intervals import difference, share
from lhts_hf.tasks.verdict import percent, points

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/results/accuracy.md"
SUMMARIES = ROOT / "docs/results/scoreboard"
TABLES_START = "<!-- scoreboard.py writes from here -->"
TABLES_END = "<!-- scoreboard.py writes up to here -->"

REPORTED = 300
PICKING = 100
WIDTH = 4  # the default K of the search, beam search and the vote
XQUAD_SKIPPED = 600  # the search's constants were chosen on some of these questions
GRANITE = "ibm-granite/granite-4.0-350m"
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGER_SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TERSE_PROMPT: Json = {
    "system_prompt": "Solve the problem in one line.",
    "examples": str(ROOT / "scripts/examples/worked_problems.csv"),
}


def f1(found: Sequence[object], wanted: Sequence[object]) -> float:
    """The harmonic mean of precision and recall, over items that may repeat."""
    shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if shared else float(found == wanted)


def word_f1(reply: str, answers: list[str]) -> float:
    """SQuAD's F1 of the whole reply, against the answer that suits it best."""
    return max(f1(words(reply), words(answer)) for answer in answers)


def field_f1(reply: str, answers: list[str]) -> float:
    """F1 over the fields of an object. A field counts if its value is right, apart from case and articles."""
    found, wanted = (json.loads(read_json(text) or "{}") for text in (reply, answers[0]))
    if not isinstance(found, dict):
        return 0.0
    return f1(*([(key, *words(str(value))) for key, value in own.items()] for own in (found, wanted)))


def read_rows(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def word_problems(data: Path) -> list[Json]:
    """The problems of mawps and SVAMP by turns, each once."""
    turns = zip(*(read_rows(data / name / "questions.jsonl") for name in ("mawps", "svamp")), strict=False)
    return list({row["question"]: row for row in chain.from_iterable(turns)}.values())


class Benchmark(NamedTuple):
    """A set of questions, and how they are asked and marked."""

    title: str
    source: str  # benchmarks with one source ask the same questions, so their scores are not independent
    read: Callable[[Path], list[Json]]
    options: Json  # for `evaluate_task`
    schema: str | None = None  # a file in DATA


BENCHMARKS = {
    "terse": Benchmark(
        "word problems, terse prompt",
        "word problems",
        word_problems,
        {**TERSE_PROMPT, "marker": "number", "max_new_tokens": 96},
    ),
    "xquad": Benchmark(
        "XQuAD",
        "XQuAD",
        lambda data: read_rows(data / "xquad/questions.jsonl")[XQUAD_SKIPPED:],
        {
            "template": "{context}\n\nQuestion: {question}\nAnswer with only a few words from the text.",
            "marker": word_f1,
            "max_new_tokens": 64,
        },
    ),
    "alone": Benchmark(
        "word problems, question alone", "word problems", word_problems, {"marker": "number", "max_new_tokens": 256}
    ),
    "e2e": Benchmark(
        "E2E",
        "E2E",
        lambda data: read_rows(data / "e2e/questions.jsonl"),
        {"question_column": "text", "marker": field_f1, "max_new_tokens": 128},
        schema="e2e/schema.json",
    ),
    "gsm8k": Benchmark(
        "short GSM8K",
        "GSM8K",
        lambda data: read_rows(data / "gsm8k/train_short.jsonl"),
        {"marker": "number", "max_new_tokens": 256},
    ),
}


class Cell(NamedTuple):
    model: str
    benchmark: str
    batch: int = 100  # how many questions are decoded at once

    @property
    def name(self) -> str:
        return f"{self.model.partition('/')[2].lower()}_{self.benchmark}"

    @property
    def title(self) -> str:
        return f"{self.model.partition('/')[2]}, {BENCHMARKS[self.benchmark].title}"


CELLS = [
    *(Cell(model, "terse", batch=24) for model in (GRANITE, SMOL)),
    *(Cell(model, "xquad", batch=12) for model in (GRANITE, SMOL)),
    *(Cell(model, name) for name in ("alone", "e2e", "gsm8k") for model in (GRANITE, SMOL)),
    Cell(LARGER_SMOL, "terse"),
]

# Each stage is one call of `evaluate_task`: its options, and the row of the table that each of its samplers becomes.
STAGES: dict[str, tuple[Json, dict[str, str]]] = {
    "greedy": ({}, {"greedy": "greedy"}),
    "default": ({"length_bonus": DEFAULT_LENGTH_BONUS}, {"search": "search", "beam": "beam"}),
    "picked": ({}, {"search": "picked"}),
    "sampled": ({"myopic_temperature": [0.3, 0.7]}, {"myopic": "myopic", "vote": "vote"}),
}
ROW_TITLES = {
    "greedy": "Greedy",
    "search": "Search at its default",
    "picked": "Search as picked",
    "beam": "Beam search of 4",
    "myopic": "{label}",
    "vote": "{label}",
}
FIGURES = {"rows": ".0f", "seconds": ".2f", "length": ".0f", "repetition_4": ".3f", "cut_off": ".0%"}
MAIN_ROWS = ("greedy", "search", "picked", "beam")


def read_summary(folder: Path, cell: Cell) -> Json:
    path = folder / f"{cell.name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {"rows": {}}


def _summary_row(results: Json, sampler: str) -> Json:
    """What the tables need of one sampler's results."""
    figures = {name: results["figures"][name][sampler] for name in FIGURES}
    tried = [own for own in results["tried"] if own["sampler"] == sampler]
    return {
        "label": results["samplers"][sampler]["label"],
        "length_bonus": results["samplers"][sampler]["length_bonus"],
        **{name: round(figure["value"], 4) if figure else 0.0 for name, figure in figures.items()},
        "tried": {own["label"]: round(own["accuracy"]["value"], 4) for own in tried},
        "scores": [json.loads(f"{item['replies'][sampler]['score']:.4g}") for item in results["items"]],
    }


@lru_cache(maxsize=1)
def _model(name: str) -> LLM:
    return load_llm(name, dtype=DTYPE)


def measure(cell: Cell, stage: str, options: argparse.Namespace) -> None:
    """Run one stage of a cell, and add its rows to the cell's summary."""
    benchmark = BENCHMARKS[cell.benchmark]
    settings, rows = STAGES[stage]
    if benchmark.schema:
        schema = json.dumps(json.loads((options.data / benchmark.schema).read_bytes()), ensure_ascii=False)
        asking = f"Extract the facts that the text states, as JSON. Leave out every other field. The schema is {schema}"
        settings = {**settings, "json_schema": schema, "system_prompt": asking}
    llm = _model(cell.model)
    llm.batch_size = cell.batch * (1 if stage == "greedy" else WIDTH)
    progress = f"{cell.name}.greedy" if stage == "greedy" else cell.name  # a progress file has one batch size
    result = evaluate_task(
        llm,
        benchmark.read(options.data)[: REPORTED + PICKING],
        chat=True,
        samplers=list(rows),
        num_picking=PICKING,
        progress_file=options.output / f"{progress}.progress.jsonl",
        clock=time.process_time,
        **benchmark.options,
        **settings,
    )
    write_text(options.output / f"{cell.name}.{stage}.json", json.dumps(result.data))
    summary = read_summary(options.summaries, cell)
    summary["dtype"] = DTYPE
    summary["processor"] = str(torch.cpu.get_capabilities().get("cpu_name", "")).strip()
    summary["groups"] = [item["group"] for item in result.items]
    summary["rows"] |= {row: _summary_row(result.data, sampler) for sampler, row in rows.items()}
    write_text(options.summaries / f"{cell.name}.json", json.dumps(summary, separators=(",", ":")) + "\n")


def run(options: argparse.Namespace) -> None:
    cells = [cell for cell in CELLS if not options.cells or cell.name in options.cells]
    work = [(cell, stage) for cell in cells for stage in ("greedy", "default", "picked")]
    work += [(cell, "sampled") for cell in cells if cell.benchmark == "terse"]
    work.sort(key=lambda step: step[0].model == LARGER_SMOL)
    for cell, stage in work:
        is_done = set(STAGES[stage][1].values()) <= set(read_summary(options.summaries, cell)["rows"])
        if is_done == options.again:
            print(f"{time.strftime('%X')} {cell.title}: {stage}", flush=True)
            measure(cell, stage, options)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def gap(summaries: dict[Cell, Json], first: str, second: str) -> Json:
    """The paired difference of two rows over all questions of these cells.

    A question that several cells ask counts as one group, so the interval does not take them to be independent.
    """
    names = [
        f"{BENCHMARKS[cell.benchmark].source} {group}" for cell, own in summaries.items() for group in own["groups"]
    ]
    scores = [np.concatenate([own["rows"][row]["scores"] for own in summaries.values()]) for row in (first, second)]
    return dict(difference(scores[0].astype(float), scores[1].astype(float), np.unique(names, return_inverse=True)[1]))


def _total(summaries: dict[Cell, Json], row: str, figure: str) -> float:
    return sum(own["rows"][row][figure] for own in summaries.values())


def _averages(summaries: dict[Cell, Json]) -> str:
    sums = {cell: own for cell, own in summaries.items() if cell.benchmark in ("terse", "alone", "gsm8k")}
    table = [["", "Cells", "Over greedy", "Over beam search", "Rows, of beam search's", "CPU seconds, of its"]]
    for title, some in (("all tasks", summaries if sums != summaries else {}), ("word problems and GSM8K", sums)):
        for row in ("search", "picked", "beam") if some else ():
            gaps = [points(gap(some, row, other)) if other != row else "" for other in ("greedy", "beam")]
            costs = [f"{_total(some, row, name) / _total(some, 'beam', name):.0%}" for name in ("rows", "seconds")]
            table.append([f"{ROW_TITLES[row]}, {title}", str(len(some)), *gaps, *costs])
    return markdown_table(table)


def _extremes(summaries: dict[Cell, Json]) -> str:
    table = [["Over greedy", "Best cell", "Worst cell"]]
    for row in ("search", "picked"):
        gaps = {cell.title: gap({cell: own}, row, "greedy") for cell, own in summaries.items()}
        ranked = sorted(gaps.items(), key=lambda item: -item[1]["value"])
        table.append([ROW_TITLES[row], *(f"{points(own)}: {title}" for title, own in (ranked[0], ranked[-1]))])
    return markdown_table(table)


def _cell_table(cell: Cell, summary: Json) -> str:
    table = [["", "Score", "Over greedy", "Over beam search", "Rows", "CPU seconds", "Length", "rep-4", "Cut off"]]
    for row in filter(summary["rows"].__contains__, ROW_TITLES):
        own = summary["rows"][row]
        title = ROW_TITLES[row].format(label=own["label"].capitalize())
        score = percent(dict(share(np.array(own["scores"], dtype=float), np.array(summary["groups"]))))
        gaps = [points(gap({cell: summary}, row, other)) if other != row else "" for other in ("greedy", "beam")]
        figures = [format(own[name], style) for name, style in FIGURES.items()]
        table.append([f"{title} (bonus {own['length_bonus']:g})" if row == "picked" else title, score, *gaps, *figures])
    setting = f"{len(summary['groups'])} questions, in {summary['dtype']} on {summary['processor'] or 'a CPU'}."
    return f"### {cell.title}\n\n{setting}\n\n{markdown_table(table)}"


def tables(folder: Path) -> str:
    """The page's tables, from the summaries in `folder`. Only cells that have all the main rows enter an average."""
    summaries = {cell: read_summary(folder, cell) for cell in CELLS}
    finished = {cell: own for cell, own in summaries.items() if set(MAIN_ROWS) <= set(own["rows"])}
    missing = [
        cell.title if "beam" not in own["rows"] else f"{cell.title} ({words})"
        for cell, own in summaries.items()
        for row, words in (("picked", "the picked bonus"), ("vote", "the vote and myopic temperature"))
        if row not in own["rows"] and (row == "picked" or (cell.benchmark == "terse" and cell in finished))
    ]
    blocks = [f"**Cells measured: {len(finished)} of {len(CELLS)}.**"]
    if missing:
        blocks[0] += f" Not yet run: {'; '.join(missing)}."
    if len(finished) > 1:
        blocks += ["### Over the measured cells", _averages(finished), _extremes(finished)]
    return "\n\n".join([*blocks, *(_cell_table(cell, own) for cell, own in summaries.items() if "beam" in own["rows"])])


def with_tables(page: str, folder: Path) -> str:
    before, after = page.partition(TABLES_START)[0], page.partition(TABLES_END)[2]
    return f"{before}{TABLES_START}\n\n{tables(folder)}\n\n{TABLES_END}{after}"


def write_page(options: argparse.Namespace) -> None:
    write_text(PAGE, with_tables(PAGE.read_text(encoding="utf-8"), options.summaries))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", type=Path, default=SUMMARIES, help="The folder of the cells' summaries.")
    modes = parser.add_subparsers(required=True)
    running = modes.add_parser("run", help="Measure what is missing.")
    running.add_argument("data", type=Path)
    running.add_argument("--output", type=Path, default=Path("outputs/scoreboard"), help="Where the replies are kept.")
    running.add_argument("--cells", nargs="+", choices=[cell.name for cell in CELLS], help="By default all.")
    running.add_argument("--again", action="store_true", help="Redo what is done, from the replies that are kept.")
    running.set_defaults(mode=run)
    modes.add_parser("page", help="Write the tables into the page.").set_defaults(mode=write_page)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.mode(options)


if __name__ == "__main__":
    main()
