"""Every kind of work on the stand-in accelerator, against the same work on the CPU.

The stand-in cannot be removed from a process, so test_accelerators.py runs this file in one of its own.
"""

import device_stand_in
import pytest
import serving
import tiny
import torch
from accelerate.state import AcceleratorState
from torch.testing import assert_close

from lhts_hf import LLM, LHTSForCausalLM, LHTSTrainingArguments, SamplingParams, evaluate_task, export_model
from lhts_hf.cli.main import main
from lhts_hf.sampling.params import SAMPLERS
from lhts_hf.training.sources import SOURCES

DEVICE = device_stand_in.install()
PROMPTS = ["ab", "c De"]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["cuda", "mps"])
def rules(request, monkeypatch):
    monkeypatch.setattr(device_stand_in.settings, "rules", request.param)


@pytest.fixture
def mps(monkeypatch):
    """Apply MPS's rules, which include CUDA's."""
    monkeypatch.setattr(device_stand_in.settings, "rules", "mps")


def learned(family="gpt2", **settings):
    return tiny.learned(family, num_hidden_layers=1, **settings)


@pytest.fixture(scope="module")
def llms():
    return [LLM(learned().to(device), tokenizer=tiny.tokenizer()) for device in (DEVICE, "cpu")]


def assert_same_replies(llms, **settings):
    params = SamplingParams(max_new_tokens=3, seed=0, **settings)
    for found, expected in zip(*(llm.chat(PROMPTS, params) for llm in llms), strict=True):
        assert found.tokens == expected.tokens
        assert found.log_p == pytest.approx(expected.log_p, abs=1e-3)


def test_the_stand_in_refuses_what_the_real_devices_do(mps):
    ones = torch.ones(2, device=DEVICE)
    assert (2 * ones[torch.tensor([1])] + torch.tensor(1.0)).tolist() == [3]
    for error, misuse in (
        (RuntimeError, lambda: ones + torch.ones(2)),
        (RuntimeError, lambda: ones.gather(0, torch.tensor([0]))),
        (RuntimeError, lambda: torch.ones(2)[ones.long()]),
        (RuntimeError, lambda: ones.multinomial(1, generator=torch.Generator())),
        (TypeError, ones.numpy),
        (TypeError, ones.double),
        (NotImplementedError, lambda: torch.linalg.eig(ones.diag())),
    ):
        with pytest.raises(error):
            misuse()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_gives_the_cpus_replies(llms, rules, sampler):
    assert_same_replies(llms, sampler=sampler)


@pytest.mark.parametrize("sampler", ["myopic", "particles", "search"])
def test_penalties_truncation_stops_and_schemas_give_the_cpus_replies(llms, mps, sampler):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": {5: 1.0}}
    assert_same_replies(llms, sampler=sampler, top_k=9, top_p=0.9, min_p=0.01, stop="Q", logprobs=2, **penalties)
    assert_same_replies(llms, sampler=sampler, json_schema={"enum": [7, 70]})


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "greedy"},
        {"sampler": "myopic", "repetition_penalty": 1.3},
        {"sampler": "particles"},
        {"sampler": "search"},
        {"sampler": "beam"},
    ],
    ids=str,
)
def test_the_host_reads_from_the_device_at_most_twice_a_step(llms, settings):
    reads = []
    for steps in (2, 2, 4):  # the first call also examines the model
        before = device_stand_in.settings.reads
        llms[0].generate([*"abcdefgh"], SamplingParams(max_new_tokens=steps, ignore_eos=True, seed=0, **settings))
        reads.append(device_stand_in.settings.reads - before)
    assert 1 <= (reads[2] - reads[1]) / 2 <= 2


def test_generate_gives_the_cpus_tokens(llms, rules):
    for options in ({"do_sample": False}, {"num_particles": 2}):
        found = []
        for model in (llm.backend.model for llm in llms):
            batch = {name: value.to(model.device) for name, value in tiny.pad([[5, 6], [7]]).items()}
            torch.manual_seed(0)
            found.append(model.generate(**batch, long_horizon_temperature=0.6, max_new_tokens=3, **options).tolist())
        assert found[0] == found[1]


def test_a_task_gets_the_cpus_replies(llms, rules):
    rows = [{"question": text, "answer": "a"} for text in ("a", "b c", "d", "e")]
    results = [evaluate_task(llm, rows, samplers=["greedy", "search"], max_new_tokens=2) for llm in llms]
    texts = [[reply["text"] for item in result.items for reply in item["replies"].values()] for result in results]
    assert texts[0] == texts[1] and len(texts[0]) >= 8


def test_the_server_gives_the_cpus_replies(llms, rules):
    texts = []
    for llm in llms:
        with serving.serving(llm, max_new_tokens=3) as server:
            whole = server.complete(seed=0, sampler="particles", logprobs=2, echo=True).choices[0]
            pieces = [part.choices[0].delta.content or "" for part in server.chat(stream=True, sampler="search")]
            texts.append((whole.text, whole.logprobs.tokens, "".join(pieces)))
    assert texts[0] == texts[1]


def test_a_name_loads_on_the_accelerator_unless_the_cpu_is_asked_for(base_folder, rules, capsys):
    assert LLM(base_folder).backend.model.device == LLM(base_folder, device=0).backend.model.device == DEVICE
    printed = []
    for flags in ([], ["--device", "cpu"]):
        before = device_stand_in.settings.reads
        main(["generate", "--model", base_folder, "--sampler", "greedy", "--max_new_tokens", "3", *flags])
        assert (device_stand_in.settings.reads > before) == (not flags)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]


@pytest.mark.parametrize(("family", "target"), [("gpt2", "adapter"), ("llama", "transformers")])
def test_an_export_loses_what_it_does_on_the_cpu(tmp_path, rules, family, target):
    options = {"target": target, "tokenizer": tiny.tokenizer(), "prompts": ["a"], "max_loss": 1e3}
    distances = []
    for device in (DEVICE, torch.device("cpu")):
        model = learned(family, max_position_embeddings=16).to(device)
        distances.append(export_model(model, tmp_path / device.type, 0.6, **options).distances.export["high"])
    assert distances[0] == pytest.approx(distances[1], abs=1e-2)


def train(folder, network, source, has_lora=True, resume=None, **settings):
    """Return the trained weights after two steps."""
    rows = [{"text" if source == "corpus" else "prompt": text} for text in ("abc de", "f g")]
    parts = {"processing_class": tiny.tokenizer(), "peft_config": tiny.lora() if has_lora else None}
    small = {"length_policy": "exact", "per_device_train_batch_size": 2, "max_new_tokens": 2, "adam_epsilon": 1e-3}
    trainer = tiny.trainer(folder, network, rows, parts=parts, sample_source=source, **small, **settings)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.model.get_input_embeddings().weight.is_cpu == trainer.args.use_cpu
    trainer.save_model()
    AcceleratorState._reset_state(reset_partial_state=True)
    return {name: weight.detach().cpu() for name, weight in trainer.model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("rules", "source", "has_lora"),
    [("cuda", "model", True), ("mps", "model", False), ("mps", "particles", True), ("mps", "corpus", True)],
    indirect=["rules"],
)
def test_training_resumes_to_the_same_weights(tmp_path, rules, source, has_lora):
    settings = {"use_cpu": False, "save_strategy": "steps", "save_steps": 1}
    whole = train(tmp_path / "whole", tiny.base(num_hidden_layers=1), source, has_lora, **settings)
    first = str(tmp_path / "whole/checkpoint-1")
    assert_close(
        train(tmp_path / "resumed", tiny.base(num_hidden_layers=1), source, has_lora, first, **settings), whole
    )
    assert whole["temperature_prefix.vector"].any()
    saved = LHTSForCausalLM.from_pretrained(tmp_path / "whole")
    assert_close(saved.temperature_prefix.vector.data, whole["temperature_prefix.vector"])


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_model_over_two_devices_gives_the_cpus_replies(is_tied):
    model, plain = (tiny.learned("llama", tie_word_embeddings=is_tied) for _ in range(2))
    device_stand_in.spread(model.language_model, DEVICE)
    model.temperature_prefix.to(DEVICE)
    model.lookahead.to(model.get_output_embeddings().weight.device)
    llms = [LLM(own, tokenizer=tiny.tokenizer()) for own in (model, plain)]
    for sampler in ("model", "model_particles", "search"):
        assert_same_replies(llms, sampler=sampler, repetition_penalty=1.2, logprobs=1)


def _seeing_two_gpus(set_up):
    def changed(args):
        set_up(args)
        args._n_gpu = 2

    return changed


@pytest.mark.parametrize(
    ("source", "is_tied"), [*((name, False) for name in SOURCES), ("corpus", True), ("model", True)]
)
def test_a_model_over_two_devices_trains_with_lora_as_on_one(tmp_path, monkeypatch, source, is_tied):
    spread, plain = (tiny.base("llama", tie_word_embeddings=is_tied) for _ in range(2))
    with monkeypatch.context() as on_cpu:
        on_cpu.delenv("ACCELERATE_TORCH_DEVICE")
        expected = train(tmp_path / "one", plain, source)
    # `Trainer` sets `_n_gpu` to 1 once it has seen that the model is spread. Until then, two GPUs are visible.
    monkeypatch.setattr(LHTSTrainingArguments, "__post_init__", _seeing_two_gpus(LHTSTrainingArguments.__post_init__))
    found = train(tmp_path / "two", device_stand_in.spread(spread, DEVICE), source, use_cpu=False)
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
