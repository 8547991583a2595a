"""Try other ways of choosing a reply from the search's pools, which `scoreboard.py run` has kept. No model runs.

Usage: python scripts/studies/replay_pools.py [FOLDER], where FOLDER is that run's --output. It prints the table of
docs/results/accuracy.md. Each rule is judged on half of the questions, and then measured on the other half.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scoreboard import BENCHMARKS, CELLS, Cell, f1, gap, markdown_table

from lhts_hf.answers.texts import words
from lhts_hf.files import Json
from lhts_hf.tasks.verdict import points

Merit = Callable[[Json, list[Json]], float]  # of one reply in its pool. The reply of most merit is chosen.


def _has_same_answer(first: Json, second: Json) -> bool:
    return first is second or (first["answer"] is not None and first["answer"] == second["answer"])


def _overlap(first: Json, second: Json) -> float:
    return f1(words(first["text"]), words(second["text"]))


RULES: dict[str, Merit] = {
    "The answer with the most replies": lambda own, pool: sum(_has_same_answer(own, other) for other in pool),
    "The answer with the most weight": lambda own, pool: sum(o["weight"] * _has_same_answer(own, o) for o in pool),
    "The reply most like the others, by weight": lambda own, pool: sum(o["weight"] * _overlap(own, o) for o in pool),
    "Worth, and a nat for each equals sign": lambda own, pool: np.log(own["weight"]) + own["text"].count("="),
    "The longest reply within a nat of the best": lambda own, pool: (
        len(own["text"]) * (own["weight"] * np.e >= pool[0]["weight"])
    ),
    "A bound: the best reply by its mark": lambda own, pool: own["score"],
}


def replayed(items: list[Json]) -> Json:
    """Return a summary with a row for the search and for each rule. A pool is sorted by worth, which breaks ties."""
    pools = [item["replies"]["search"].get("pool") or [item["replies"]["search"] | {"weight": 1.0}] for item in items]
    rows = {"search": [pool[0]["score"] for pool in pools]}
    for name, merit in RULES.items():
        rows[name] = [pool[int(np.argmax([merit(own, pool) for own in pool]))]["score"] for pool in pools]
    return {"groups": [item["group"] for item in items], "rows": {name: {"scores": own} for name, own in rows.items()}}


def table(folder: Path) -> str:
    paths = {cell: folder / f"{cell.name}.default.json" for cell in CELLS}
    items = {cell: json.loads(path.read_bytes())["items"] for cell, path in paths.items() if path.exists()}
    columns: dict[str, dict[Cell, Json]] = {}
    for cell, own in items.items():
        kind = "Numbers" if BENCHMARKS[cell.benchmark].options["marker"] == "number" else "F1"
        for half, name in enumerate(("first half", "second half")):
            columns.setdefault(f"{kind}, {name}", {})[cell] = replayed([i for i in own if i["group"] % 2 == half])
    lines = [[name, *(points(gap(cells, name, "search")) for cells in columns.values())] for name in RULES]
    return markdown_table([["Rule", *columns], *lines])


if __name__ == "__main__":
    print(table(Path(sys.argv[1] if sys.argv[1:] else "outputs/scoreboard")))
