"""The scoreboard's markers, its resuming, and that its page says what its summaries hold."""

import json
from argparse import Namespace

import numpy as np
import pytest
import replay_pools
import reward_gains
import scoreboard
import scripted
import tiny

from lhts_hf import LLM
from lhts_hf.inference.engine import Engine
from lhts_hf.tasks.intervals import difference


def test_the_page_has_the_tables_of_the_committed_summaries():
    page = scoreboard.PAGE.read_text(encoding="utf-8")
    assert scoreboard.with_tables(page, scoreboard.SUMMARIES) == page


def test_f1():
    assert scoreboard.word_f1("In the year 1996.", ["1995", "year 1996"]) == pytest.approx(0.8)
    answer = ['{"name": "The Mill", "food": "Indian", "area": "riverside"}']
    assert scoreboard.field_f1('{"name": "mill", "food": "French"}', answer) == pytest.approx(0.4)
    assert scoreboard.field_f1('{"name": "The Mill"', answer) == 0


def test_a_replay_scores_the_reply_that_each_rule_chooses():
    replies = [("It is 3.", "3", 0.0, 0.4), ("2 + 2 = 4", "4", 1.0, 0.35), ("Four.", "4", 1.0, 0.25)]
    pool = [dict(zip(("text", "answer", "score", "weight"), reply, strict=True)) for reply in replies]
    rows = replay_pools.replayed([{"group": 0, "replies": {"search": {"pool": pool}}}])["rows"]
    assert [row["scores"] for row in rows.values()] == [[0], [1], [1], [0], [1], [1], [1]]


def test_a_run_measures_only_what_is_missing_and_shared_questions_count_once(tmp_path, monkeypatch):
    (tmp_path / "gsm8k").mkdir()
    rows = [{"question": f"Why {number}?", "answers": [str(7 + number % 2)]} for number in range(8)]
    (tmp_path / "gsm8k/train_short.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(scoreboard, "PICKING", 2)
    monkeypatch.setattr(scoreboard, "_model", lambda name: scripted.llm("7"))
    monkeypatch.setitem(scoreboard.BENCHMARKS["gsm8k"].options, "max_new_tokens", 3)
    cells = [cell for cell in scoreboard.CELLS if cell.benchmark == "gsm8k"]
    folders = {"data": tmp_path, "output": tmp_path, "summaries": tmp_path / "summaries"}
    options = Namespace(**folders, cells=[cell.name for cell in cells], again=False)
    scoreboard.run(options)
    monkeypatch.delattr(scoreboard, "evaluate_task")
    scoreboard.run(options)

    tables = scoreboard.tables(options.summaries)
    assert tables.startswith("**Cells measured: 2 of 11.** Not yet run: granite-4.0-350m, word problems, terse prompt;")
    assert "| Search as picked (bonus 0.3) |" in tables
    summaries = {cell: scoreboard.read_summary(options.summaries, cell) for cell in cells}
    for summary in summaries.values():
        summary["rows"]["search"]["scores"] = [1] * 6
    greedy = np.array(summaries[cells[0]]["rows"]["greedy"]["scores"] * 2, dtype=float)
    assert 0 < greedy.mean() < 1
    assert scoreboard.gap(summaries, "search", "greedy") == difference(np.ones(12), greedy, np.tile(np.arange(6), 2))


def test_the_study_of_rewards_compares_at_equal_rows_and_resumes(tmp_path, monkeypatch):
    problems = [{"question": f"Why {number}?", "answer": "7"} for number in range(3)]
    chats = [{"messages": [{"role": "user", "content": row["question"]}]} for row in problems]
    files = {"mawps/questions": problems, "svamp/questions": problems, "chat/validation": chats, "chat/train": []}
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for job in reward_gains.JOBS.values():
        monkeypatch.setitem(job.options, "max_new_tokens", 3)
    monkeypatch.setitem(reward_gains.JOBS["sums"].options, "num_examples", 1)
    monkeypatch.setattr("lhts_hf.tasks.report.html_report", lambda results: "")
    llm = LLM(tiny.base(max_position_embeddings=600), tokenizer=tiny.tokenizer())
    monkeypatch.setattr(reward_gains, "load_llm", lambda *args, **kwargs: llm)
    options = Namespace(data=tmp_path, output=tmp_path / "out", jobs=["sums", "rules"], reported=2, picking=1)
    options.model = None
    reward_gains.run(options)
    tables = [(options.output / f"{name}.md").read_text() for name in options.jobs]
    assert all(text.count("(the rival)") == text.count("with no reward") == 1 for text in tables)
    results = json.loads((options.output / "sums.json").read_text())
    rows = {key: figure["value"] for key, figure in results["figures"]["rows"].items()}
    enough = [cost for key, cost in rows.items() if key.startswith("likeliest") and cost >= rows["search"]]
    assert rows[reward_gains.rival_at_equal_rows(results)] == min(enough)
    monkeypatch.delattr(Engine, "add")
    reward_gains.run(options)
    assert [(options.output / f"{name}.md").read_text() for name in options.jobs] == tables
