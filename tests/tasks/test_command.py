import json
import os
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from lhts_hf.cli.main import main
from lhts_hf.evaluation.samples import ParticleSampler, Sampler
from lhts_hf.evaluation.sampling import Engine

TASK = "evaluate task --model base --dataset quiz.jsonl --max_new_tokens 5 --output r.json"
FROZEN = Path(__file__).parents[1] / "fixtures/task_v1"
STOCK = ["greedy", "myopic", "vote", "likeliest", "beam", "particles", "particle_vote"]


def write_quiz(count, answer=lambda text: "a", **columns):
    texts = [f"{chr(97 + i % 26)}{chr(65 + i // 26)}{'x' * (i % 4)}" for i in range(count)]
    Path("quiz.jsonl").write_text(
        "".join(json.dumps({"Question": t, "ANSWER": answer(t), **columns}) + "\n" for t in texts)
    )


def results(timeless=False):
    found = json.loads(Path("r.json").read_text())
    if timeless:
        del found["figures"]["seconds"], found["verdict"]
    return found


@pytest.fixture(autouse=True)
def _folder(tmp_path, base_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text("def mark(reply, answers):\n    return reply[:1].islower(), reply[:1].islower()\n")


@pytest.fixture
def calls(monkeypatch):
    """Each call of the engine, as its prompts, its sampler and its copies. No page is drawn."""
    seen = []
    sample = Engine.sample
    monkeypatch.setattr(Engine, "sample", lambda self, *given: seen.append(given) or sample(self, *given))
    monkeypatch.setattr("lhts_hf.tasks.report.html_report", lambda results: "")
    return seen


def test_greedy_gets_the_marks_that_transformers_own_replies_earn(capsys):
    stock = tiny.base()
    tokenizer = tiny.tokenizer()

    def answer(text):
        ids = torch.tensor([[0, *tokenizer(text).input_ids]])
        reply = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5)[0, ids.shape[1] :]
        return "<script>no</script>" if text.endswith("xxx") else tokenizer.decode(reply, skip_special_tokens=True)

    write_quiz(12, answer)
    main(f"{TASK} --marker text --myopic_temperatures 1".split())
    printed = capsys.readouterr().out
    found = results()
    assert list(found["figures"]["accuracy"]) == STOCK
    assert [found["samplers"][name]["label"] for name in ("particles", "particle_vote")] == [
        "4 particles at T = 0.1",
        "vote of 4 particles at T = 0.5",
    ]
    assert found["figures"]["accuracy"]["greedy"]["value"] == 9 / 12
    rows = {name: estimate["value"] for name, estimate in found["figures"]["rows"].items()}
    assert rows["vote"] == rows["likeliest"] == pytest.approx(4 * rows["myopic"])
    assert rows["greedy"] == found["figures"]["length"]["greedy"]["value"]
    assert printed.startswith(found["verdict"]["lines"][0][:40])
    assert found["verdict"]["lines"][0] in Path("r.html").read_text(encoding="utf-8")
    assert sorted(os.listdir()) == ["base", "own.py", "quiz.jsonl", "r.html", "r.json"]


def test_nothing_is_drawn_twice_and_losing_settings_do_not_see_the_reported_questions(calls):
    write_quiz(60)
    flags = "--marker own.py:mark --long_horizon_temperature 0.3 0.6 --num_particles 2 3 --batch_size 200"
    main(f"{TASK} {flags}".split())
    found = results()
    assert (found["num_picking"], found["size"], found["comparisons"]) == (20, 40, 6)
    picking = [(sampler, copies) for prompts, sampler, copies in calls if len(prompts) == 20]
    reported = [sampler for prompts, sampler, _ in calls if len(prompts) == 40]
    assert [call for call in picking if isinstance(call[0], Sampler)] == [(Sampler(None, t), 3) for t in (0.3, 0.7)]
    assert len(set(reported)) == len(reported)
    assert [sampler.run_on for sampler in reported if isinstance(sampler, ParticleSampler)] == [False, True]
    assert not set(map(tuple, calls[0][0])) & set(map(tuple, calls[-1][0]))
    assert all(list(map(len, prompts)) == sorted(map(len, prompts), reverse=True) for prompts, *_ in calls)
    for name in STOCK[1:]:
        tried = [row for row in found["tried"] if row["sampler"] == name]
        best = max(row["accuracy"]["value"] for row in tried)
        assert [(row["label"], row["accuracy"]["value"]) for row in tried if row["chosen"]] == [
            (found["samplers"][name]["label"], best)
        ]


def test_a_stopped_run_resumes_to_the_same_result(calls, monkeypatch, capsys):
    write_quiz(12)
    command = f"{TASK} --marker own.py:mark --batch_size 16 --num_picking 4 --overwrite".split()
    main(command)
    whole = results(timeless=True)
    needed = len(calls)
    sample = Engine.sample

    def interrupted(self, *given):
        if len(calls) == needed + 5:
            raise KeyboardInterrupt
        return sample(self, *given)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Engine, "sample", interrupted)
        main(command)
    with Path("r.progress.jsonl").open("a") as file:
        file.write('[["half a li')
    with pytest.raises(SystemExit):
        main([*command, "--seed", "1"])
    assert "differs in seed" in capsys.readouterr().err
    main([*command, "--keep_progress"])
    assert results(timeless=True) == whole
    main([*command, "--marker", "contains", "--samplers", "greedy", "beam"])
    assert len(calls) == 2 * needed
    assert list(results()["samplers"]) == ["greedy", "beam"]


def test_a_checkpoint_adds_its_own_rows_and_the_others_are_its_bases(calls):
    tiny.learned().save_pretrained("learned")
    tiny.tokenizer().save_pretrained("learned")
    write_quiz(6)
    replies = {}
    for name in ("base", "learned"):
        main(f"{TASK} --model {name} --chat --overwrite --marker text --length_policy stepwise".split())
        items = results()["items"]
        replies[name] = {key: [item["replies"][key]["text"] for item in items] for key in results()["samplers"]}
    assert list(replies["learned"]) == [*STOCK, "model", "model_greedy"]
    assert {key: replies["learned"][key] for key in STOCK} == replies["base"]
    assert replies["learned"]["model_greedy"] != replies["base"]["greedy"]
    assert results()["figures"]["rows"]["model"] == results()["figures"]["length"]["model"]


def test_one_question_gets_a_result_and_no_winner(calls):
    write_quiz(1)
    main(f"{TASK} --length_policy neutral --long_horizon_temperature 0.5 --max_new_tokens 1".split())
    assert results()["verdict"]["use"] is None
    assert sum(isinstance(sampler, ParticleSampler) for _, sampler, _ in calls) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--answer_column gold", "no column 'gold'"),
        ("--answer_column blank", "line 1: column 'blank' is empty"),
        ("--template {topic}:{question}", "no column 'topic'"),
        ("--template {question}{answer}", "would show the model the answer"),
        ("--template hello", "names no column"),
        ("--max_new_tokens 44", "line 3 has 4 tokens"),
        ("--marker number", "line 1: the answer 'a' has no number"),
        ("--marker nubmer", "must be one of"),
        ("--marker own.py:missing", "could not be loaded"),
        ("--marker operator:concat", "failed on the reply"),
        ("--answer_pattern (", "not a valid regular expression"),
        ("--samplers model", "needs a trained"),
        ("--samplers beams", "no sampler 'beams'"),
        ("--num_picking 4", "leaves none"),
        ("--num_examples 4", "no questions"),
        ("--num_particles 0", "at least 1"),
        ("--output quiz.jsonl --overwrite", "this run's input"),
    ],
)
def test_bad_input_is_refused_before_any_generation(calls, capsys, flags, message):
    write_quiz(4, blank=" ")
    with pytest.raises(SystemExit):
        main(f"{TASK} {flags}".split())
    assert message in capsys.readouterr().err
    assert calls == []


def test_version_1_results_report_and_their_text_stays_text(capsys):
    shutil.copy(FROZEN / "results.json", "r.json")
    main(["evaluate", "--results", "r.json"])
    page = Path("r.html").read_text(encoding="utf-8")
    assert "Nothing beats greedy" in capsys.readouterr().out
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert [source[:15] for source in re.findall(r'src="([^"]*)', page)] == ["data:image/png;"] * 2
    Path("r.json").write_text(json.dumps({**results(), "task_version": 2}))
    with pytest.raises(SystemExit):
        main(["evaluate", "--results", "r.json", "--overwrite"])
    assert "Upgrade lhts_hf" in capsys.readouterr().err


def test_version_1_progress_resumes_with_no_generation(calls):
    frozen = json.loads((FROZEN / "results.json").read_text())
    path = Path(shutil.copy(FROZEN / "progress.jsonl", "r.progress.jsonl"))
    header, *batches = path.read_text().splitlines(keepends=True)
    header = json.loads(header)
    del header["identity"]["weights"]  # random weights can differ between releases of torch
    path.write_text(json.dumps(header) + "\n" + "".join(batches))
    shutil.copy(FROZEN / "quiz.jsonl", "quiz.jsonl")
    main(f"{TASK} --marker own.py:mark --samplers greedy vote --myopic_temperatures 1 --num_particles 2".split())
    assert calls == []
    assert results()["items"] == frozen["items"]
