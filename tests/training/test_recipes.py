"""A sample source owns its defaults, a run says which it chose, and a resumed run keeps its own."""

import json
import os
import signal

import pytest
import tiny
from torch.testing import assert_close

from lhts_hf import LLM, LHTSTrainer, LHTSTrainingArguments, SamplingParams
from lhts_hf.training import calibration
from lhts_hf.training.checkpoint_files import MANIFEST_NAME

PROMPTS = [{"prompt": text} for text in ("ab", "cde", "f", "gh")]


def plain(folder, data=PROMPTS, model=None, **settings):
    """A trainer with the package's own defaults."""
    settings = {"max_steps": 2, "max_new_tokens": 4, "use_cpu": True, "disable_tqdm": True, **settings}
    args = LHTSTrainingArguments(str(folder), **settings)
    model = model or tiny.base()
    return LHTSTrainer(model, args, train_dataset=data, processing_class=tiny.tokenizer(), peft_config=tiny.lora())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (PROMPTS, ["the model's own samples", "T from 0.5 to 1, horizon 16", "--sample_source particles"]),
        ([{"question": "ab", "answer": "c"}], ["as if the base model had written them", "--sample_source model"]),
        (None, ["there is no data set"]),
    ],
)
def test_a_run_says_which_mode_it_chose_and_how_to_get_the_other(tmp_path, capsys, data, words):
    plain(tmp_path, data, max_steps=1).train()
    said = capsys.readouterr().out
    assert all(part in said for part in words), said


def test_a_resumed_run_keeps_its_own_source_and_defaults(tmp_path):
    earlier = {"sample_source": "myopic", "neutral_repeats": 0, "per_device_train_batch_size": 3, "save_steps": 1}
    unbroken = plain(tmp_path / "a", temperatures=[0.6, 0.9], **earlier)
    unbroken.train()
    resumed = plain(tmp_path / "b")
    assert (resumed.plan.source, resumed.model.lookahead) == ("model", None)
    resumed.train(str(tmp_path / "a/checkpoint-1"))
    assert (resumed.plan.source, resumed.args.horizon, resumed.model.config.lookahead_rank) == ("myopic", 3, 64)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


def test_a_checkpoint_that_does_not_record_its_replies_had_one_a_prompt(tmp_path):
    plain(tmp_path, samples_per_prompt=1, max_steps=1).train()
    path = tmp_path / "checkpoint-1" / MANIFEST_NAME
    record = json.loads(path.read_text())
    del record["settings"]["samples_per_prompt"]
    path.write_text(json.dumps(record))
    with pytest.raises(ValueError, match="`samples_per_prompt` = 1"):
        plain(tmp_path, samples_per_prompt=2).train(True)
    resumed = plain(tmp_path)
    resumed.train(True)
    assert resumed.args.samples_per_prompt == 1


def test_a_further_run_can_drop_the_lookahead_term(tmp_path):
    model = tiny.learned()
    tiny.trainer(tmp_path, model, lookahead_rank=0).train()
    model.save_pretrained(tmp_path / "saved")
    loaded = type(model).from_pretrained(tmp_path / "saved")
    assert loaded.lookahead is None
    assert_close(tiny.logits(loaded), tiny.logits(model.eval()))


@pytest.mark.parametrize("source", ["myopic", "model", "particles"])
def test_a_stop_string_ends_a_sampled_reply_where_the_engine_would(tmp_path, source):
    stop = list("abcdefghijklmnopqrstuvwxyz")
    trainer = plain(tmp_path, sample_source=source, stop_strings=stop, max_new_tokens=8)
    inputs = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")[0][0]
    ends = {tiny.END, *tiny.tokenizer().convert_tokens_to_ids(stop)}
    trained = [[token for token in row if token != -100] for row in inputs["labels"].tolist()]
    replies = LLM(tiny.base(), tokenizer=tiny.tokenizer()).generate(
        ["ab"] * 8, SamplingParams(stop=stop, max_new_tokens=8)
    )
    for tokens in [*trained, *(reply.tokens for reply in replies)]:
        assert ends.isdisjoint(tokens[:-1])
        assert tokens[-1] in ends or len(tokens) == 8


@pytest.mark.parametrize(
    ("settings", "refining"),
    [
        ({"max_steps": 2}, 0),
        ({"max_steps": 8}, 32),
        ({"max_steps": 1000}, 128),
        ({"max_steps": -1, "num_train_epochs": 1}, 64),
        ({"max_steps": 1000, "sample_source": "myopic"}, 0),
    ],
)
def test_a_short_run_calibrates_on_fewer_samples(tmp_path, monkeypatch, settings, refining):
    measure_costs = calibration.measure_costs
    samples = []

    def counted(*args):
        grid, count = args[-2:]
        samples.append(len(grid) * count)
        return measure_costs(*args)

    monkeypatch.setattr(calibration, "measure_costs", counted)
    plain(tmp_path, PROMPTS * 40, **settings)._calibrate()
    assert sum(samples) == 80 + refining


def test_calibration_shows_progress_and_a_signal_stops_it_at_once(tmp_path, monkeypatch, capsys):
    measure_costs = calibration.measure_costs
    calls = []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return measure_costs(*args)

    monkeypatch.setattr(calibration, "measure_costs", interrupted)
    monkeypatch.setattr(calibration, "_PATIENCE", 0)
    with pytest.raises(SystemExit):
        plain(tmp_path, max_steps=8).train()
    assert len(calls) == 2
    assert "calibrating the length cost, part 1/" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_run_warns_at_its_start_if_its_result_will_export_without_its_prefix(tmp_path, caplog, has_lora):
    tiny.trainer(tmp_path, tiny.base("llama"), parts={"peft_config": tiny.lora() if has_lora else None})
    assert ("only without its temperature prefix" in caplog.text) != has_lora
