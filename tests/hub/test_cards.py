import json
import re
from pathlib import Path

import pytest
import tiny
from huggingface_hub import ModelCard
from transformers import GenerationConfig

from lhts_hf import LHTSForCausalLM, TemperedELBOCallback
from lhts_hf.cli.main import main
from lhts_hf.hf.shipped_code import shipped_code
from lhts_hf.hub.card import render_card
from lhts_hf.hub.saved_model import CARD_PLOTS
from lhts_hf.model.configuration import LHTSConfig

OLD_MARKER = "<!-- lhts_hf rewrites this card on every save. Delete this line to keep your own edits. -->"
ROOT = Path(__file__).parents[2]
NAMES = ("lhts-gpt2", "lhts-gpt2-paper", "lhts-smollm2-135m-instruct", "lhts-text8")
RELEASES = [ROOT / "model_cards" / name for name in NAMES]


def run_snippet(folder, monkeypatch, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec(code, {})
    return capsys.readouterr().out


@pytest.fixture
def trainer(tmp_path, base_folder):
    Path(base_folder, "README.md").write_text("---\nlicense: mit\n---\nA base model.")
    settings = {"horizon": 4, "save_strategy": "steps", "save_steps": 1, "parts": {"peft_config": tiny.lora()}}
    trainer = tiny.trainer(tmp_path / "out", base_folder, **settings)
    trainer.add_callback(TemperedELBOCallback(trainer, num_prompts=4, max_new_tokens=3))
    trainer.train()
    trainer.save_model()
    return trainer


def test_every_save_has_a_card_of_its_own_run(tmp_path, trainer):
    for folder, steps in (("out/checkpoint-1", 1), ("out", 2)):
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert (card.data.license, card.data.base_model, card.data.pipeline_tag) == ("mit", None, "text-generation")
        for fact in ("T from 0.5 to 0.8", "| 4 tokens", "| neutral", f"| {steps} steps", "Not yet compared"):
            assert fact in card.text
        assert str(tmp_path) not in card.content
    (gain,) = (entry["elbo_gain"] for entry in trainer.state.log_history if "elbo_gain" in entry)
    assert f"{trainer.tokens_trained} tokens" in card.text
    assert f"gained {gain:.2f} ±" in card.text


def test_the_snippets_run(tmp_path, trainer, monkeypatch, capsys):
    main(f"export --model {tmp_path}/out --output_dir {tmp_path}/stock --long_horizon_temperature 0.6".split())
    for name in ("out", "stock"):
        assert run_snippet(tmp_path / name, monkeypatch, capsys).startswith("the best way to")


def test_results_go_on_the_card_as_text_and_leave_it_when_the_weights_change(tmp_path, trainer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("<b>|x.txt").write_text("one\ntwo\nsix\n")
    sizes = "--long_horizon_temperature 0.6 --max_new_tokens 6 --bound_particles 0"
    main(f"evaluate --model out --dataset <b>|x.txt --output r.json --write_card {sizes}".split())
    myopic, own = json.loads(Path("r.json").read_text())["models"][0]["temperatures"][0]["samplers"]
    LHTSForCausalLM.from_pretrained("out").save_pretrained("copy")
    card = ModelCard.load(Path("copy/README.md"))
    assert card.content == Path("out/README.md").read_text(encoding="utf-8")
    assert [result.metric_value for result in card.data.eval_results] == [round(own["gain"]["value"], 3)]
    assert f"| {myopic['name']} | {myopic['elbo']['value']:.2f} ±" in card.text
    assert r"\<b\>\|x.txt" in card.text
    with pytest.raises(SystemExit):  # this would break the checkpoint's checksums
        main(f"evaluate --model out/checkpoint-2 --output s.json --write_card {sizes}".split())
    further = tiny.trainer("more", "copy")
    further.train()
    further.save_model()
    card = ModelCard.load(Path("more/README.md"))
    assert (card.data.eval_results, card.data.license) == (None, "mit")


def test_a_cards_plots_go_with_every_copy_and_leave_with_the_weights(tmp_path, trainer, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out", CARD_PLOTS).write_bytes(b"picture")
    main(["publish", "out", "me/unnamed", "--include_base"])
    assert CARD_PLOTS not in hub.repos["me/unnamed"]  # It is the user's file until the card shows it.
    config = json.loads(Path("out/config.json").read_bytes())
    config["card"]["plots"] = "Two [plots]"
    Path("out/config.json").write_text(json.dumps(config))
    main(["publish", "out", "me/model", "--include_base"])
    LHTSForCausalLM.from_pretrained("me/model").save_pretrained("copy")
    LHTSForCausalLM.from_pretrained("copy").save_pretrained("copy")
    assert Path("copy", CARD_PLOTS).read_bytes() == b"picture"
    assert rf"![Two \[plots\]]({CARD_PLOTS})" in Path("copy/README.md").read_text(encoding="utf-8")

    further = tiny.trainer("copy", "copy", overwrite_output_dir=True)
    further.train()
    further.save_model()
    Path("out", CARD_PLOTS).unlink()
    LHTSForCausalLM.from_pretrained("out").save_pretrained("lost")
    for name in ("copy", "lost"):
        assert not Path(name, CARD_PLOTS).exists()
        assert CARD_PLOTS not in Path(name, "README.md").read_text(encoding="utf-8")


def test_a_card_that_the_user_took_over_is_kept(tmp_path, trainer):
    path = tmp_path / "out/README.md"
    mine = re.sub("<!--.*-->", "My words.", path.read_text(encoding="utf-8"))
    path.write_text(mine, encoding="utf-8")
    trainer.save_model()
    trainer.create_model_card()
    assert path.read_text(encoding="utf-8") == mine


@pytest.mark.parametrize("marker", [None, OLD_MARKER], ids=["today's", "version 0.1"])
def test_edits_to_a_card_are_kept_while_its_figures_follow_the_weights(tmp_path, trainer, marker):
    path = tmp_path / "out/README.md"
    card = re.sub("<!--.*-->", marker or "\\g<0>", path.read_text(encoding="utf-8"))
    card = card.replace("- lhts\n", "- lhts\n- mine\n").replace("## Training\n", "Not for medicine.\n\n## Training\n")
    path.write_text(card + "\nThanks.\n", encoding="utf-8")
    assert "nats of tempered ELBO" in card
    further = tiny.trainer(tmp_path / "out", str(tmp_path / "out"), max_steps=3, overwrite_output_dir=True)
    further.train()
    further.save_model()
    further.save_model()
    card = ModelCard.load(path)
    assert "mine" in card.data.tags
    assert card.text.count("Not for medicine.\n\n## Training") == card.text.count("Thanks.") == 1
    assert ("| 3 steps" in card.text, "| 2 steps" in card.text, "nats of" in card.text) == (True, False, False)


def test_results_of_other_weights_never_go_on_a_card(tmp_path, trainer, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(
        [
            "evaluate",
            "--model",
            "out",
            "--limit",
            "2",
            "--max_new_tokens",
            "2",
            "--bound_particles",
            "0",
            "--output",
            "r.json",
        ]
    )
    again = ["evaluate", "--results", "r.json", "--write_card", "--overwrite"]
    main(again)
    assert "| sampler |" in Path("out/README.md").read_text(encoding="utf-8")
    trainer.args.overwrite_output_dir = True
    trainer.train()
    trainer.save_model()
    with pytest.raises(SystemExit):
        main(again)
    assert "not known to be of the weights" in capsys.readouterr().err
    assert "| sampler |" not in Path("out/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_a_release_is_small_current_and_measured(folder):
    config = LHTSConfig.from_pretrained(folder)
    assert sum(path.stat().st_size for path in folder.rglob("*.safetensors")) <= 10_000_000
    assert (folder / "README.md").read_text(encoding="utf-8") == render_card(
        config, GenerationConfig.from_pretrained(folder)
    )
    card = ModelCard.load(folder / "README.md")
    assert card.data.eval_results
    assert card.data.license != "unknown"
    assert (folder / "reference").is_dir() or re.fullmatch("[0-9a-f]{40}", config.base_model_revision)
    assert (folder / CARD_PLOTS).is_file() == (CARD_PLOTS in card.text)
    (code,) = folder.glob("*.py")
    is_current = code.read_text(encoding="utf-8") == shipped_code()
    assert is_current, "run scripts/releases/refresh.py"


def test_the_papers_gpt2_reads_t_through_its_prefix_alone_and_has_its_plots():
    folder = ROOT / "model_cards/lhts-gpt2-paper"
    config = LHTSConfig.from_pretrained(folder)
    assert (config.myopic_skip, config.lookahead_rank, config.adapter["scaled"]) == (False, 0, False)
    assert (folder / CARD_PLOTS).is_file()
    assert sum(path.stat().st_size for path in folder.iterdir()) < 20_000_000


def test_the_character_release_runs_its_snippet(monkeypatch, capsys):
    assert re.fullmatch("the best way to[a-z ]{15,20}\n", run_snippet(RELEASES[-1], monkeypatch, capsys))
