import csv
import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from lhts_hf.cli import generate
from lhts_hf.cli.main import main
from lhts_hf.cli.reply_files import write_rows

COMMAND = "generate --model base --dataset in.csv --max_new_tokens 6 --batch_size 2"
QUESTIONS = ["ab", "a b c d", "x", "hello", "abc"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, base_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(
        "id,Question,answer,reply\n" + "".join(f"00{i},{q},,mine\n" for i, q in enumerate(QUESTIONS))
    )


def read(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def test_rows_keep_their_columns_and_order_and_get_the_stock_models_reply_and_log_p():
    main(f"{COMMAND} --temperature 0 --output out.jsonl".split())
    stock = tiny.base()
    tokenizer = tiny.tokenizer()
    for index, (row, question) in enumerate(zip(read("out.jsonl"), QUESTIONS, strict=True)):
        prompt = torch.tensor([[0, *tokenizer(question).input_ids]])
        ids = stock.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)
        new = ids[0, prompt.shape[1] :]
        log_probs = stock(ids).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1).gather(1, new[:, None])
        assert list(row.values())[:4] == [f"00{index}", question, "", "mine"]
        assert row["lhts_reply"] == tokenizer.decode(new, skip_special_tokens=True)
        assert row["log_p"] == pytest.approx(log_probs.sum().item(), abs=1e-3)
        assert (row["num_tokens"], row["finished"], row["myopic_temperature"]) == (len(new), new[-1] == 0, 0)


def test_a_stopped_run_resumes_to_what_its_seed_gives(monkeypatch):
    command = f"{COMMAND} --long_horizon_temperature 0.5 0.8 --num_particles 2 --num_return_sequences 2 --chat".split()
    calls = []
    real = generate._generate

    def interrupted(*given):
        calls.append(given)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(generate, "_generate", interrupted)
    with pytest.raises(SystemExit):
        main([*command, "--output", "a.csv"])
    assert not Path("a.csv").exists()
    main([*command, "--output", "a.csv"])
    assert len(calls) == 6 + 1
    rows = read("a.csv")
    main([*command, "--output", "b.csv", "--seed", rows[0]["seed"]])
    assert rows == read("b.csv")
    assert [(row["Question"], row["long_horizon_temperature"]) for row in rows] == [
        (question, value) for question in QUESTIONS for value in ("0.5", "0.5", "0.8", "0.8")
    ]
    assert sorted(os.listdir()) == ["a.csv", "b.csv", "base", "in.csv"]


def test_prompts_from_flags_and_plain_text_get_a_column():
    Path("in.txt").write_text("one\n\ntwo\n")
    main(["generate", "--model", "base", "--max_new_tokens", "3", "--dataset", "in.txt", "--output", "a.jsonl"])
    main(["generate", "--model", "base", "--max_new_tokens", "3", "--prompt", "one", "two", "--output", "b.jsonl"])
    assert [row["text"] for row in read("a.jsonl")] == [row["prompt"] for row in read("b.jsonl")] == ["one", "two"]


def test_version_1_progress_resumes_with_no_generation(monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "fixtures/task_v1/replies.progress.jsonl", ".")
    monkeypatch.setattr(generate, "_generate", None)
    main(["generate", "--model", "base", "--prompt", "ab", "--output", "replies.jsonl"])
    assert [(row["reply"], row["log_p"], row["seed"]) for row in read("replies.jsonl")] == [(" c", -2.5, 7)]


def test_text_stays_text():
    texts = ["=1+1", " @SUM(A1)", "-2+3", "\t=x", "-3.5", 'a,"b"\r\nc', "é"]
    rows = [{"=name": text, "log_p": -1.5, "more": [float("nan"), datetime.date(2020, 1, 2)]} for text in texts]
    write_rows(Path("t.csv"), rows)
    write_rows(Path("t.jsonl"), rows)
    assert [row["'=name"] for row in read("t.csv")] == [f"'{text}" for text in texts[:4]] + texts[4:]
    assert read("t.csv")[0]["log_p"] == "-1.5"
    assert read("t.jsonl") == [{"=name": text, "log_p": -1.5, "more": [None, "2020-01-02"]} for text in texts]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("out.txt", ".jsonl or .csv"), ("in.csv --overwrite", "this run's input"), ("old.csv", "--overwrite")],
)
def test_no_file_is_replaced_unasked(capsys, flags, message):
    Path("old.csv").write_text("kept")
    with pytest.raises(SystemExit):
        main(f"{COMMAND} --output {flags}".split())
    assert message in capsys.readouterr().err
    assert Path("old.csv").read_text() == "kept"
