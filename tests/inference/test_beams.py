import pytest
import tiny

from lhts_hf import LHTSForCausalLM
from lhts_hf.evaluation.samples import BeamSampler, ParticleSampler, Sampler
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.inference.stopping import StopStrings

PROMPTS = [[0, 5, 6, 7, 3], [0, 4], [0, 9, 8, 2], [0, 3, 3], [0, 7], [0, 8, 1, 1, 4, 6]]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("beams", "ends", "batch_size"), [(2, [1], 64), (4, [2], 64), (3, [1, 5], 64), (4, [6], 1)])
def test_beam_search_returns_what_transformers_does(family, beams, ends, batch_size):
    stock = tiny.base(family, vocab_size=12, initializer_range=0.3)
    inputs = tiny.pad(PROMPTS)
    rows = stock.generate(**inputs, num_beams=beams, max_new_tokens=14, eos_token_id=ends, pad_token_id=ends[0])
    rows = rows[:, inputs["input_ids"].shape[1] :].tolist()
    expected = [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]
    engine = Engine(LHTSForCausalLM.from_base(stock), 14, ends, batch_size)
    samples = engine.sample(PROMPTS, BeamSampler(beams))
    assert samples.tokens == expected
    assert samples.log_probs == pytest.approx(engine.score(PROMPTS, expected), abs=1e-3)
    assert all(len(row) <= cost <= 1 + 13 * beams for row, cost in zip(expected, samples.rows, strict=True))


def test_beam_search_on_a_checkpoint_is_that_of_its_base():
    models = (tiny.learned(), LHTSForCausalLM.from_base(tiny.base()))
    trained, stock = (Engine(model, 6, [0]).sample(PROMPTS, BeamSampler(3)).tokens for model in models)
    assert trained == stock


@pytest.mark.parametrize(
    "sampler", [Sampler(), BeamSampler(3), ParticleSampler(0.7, 3), ParticleSampler(0.7, 3, run_on=True)]
)
def test_a_stop_rule_ends_an_output_at_once(sampler):
    model = LHTSForCausalLM.from_base(tiny.base(vocab_size=12))
    samples = Engine(model, 20, [], stop=lambda tokens: len(tokens) == 3 + tokens[0] % 2).sample(PROMPTS, sampler)
    assert [len(row) for row in samples.tokens] == [3 + row[0] % 2 for row in samples.tokens]
    assert max(samples.rows) <= 4 * 3


def test_a_stop_string_spans_tokens_and_does_not_count_at_the_start():
    tokenizer = tiny.tokenizer()
    stop = StopStrings(tokenizer, ["\n\n", "Q:"])
    texts = ("\n\n", "\n\na\n", "\n\na\n\n", "a Q", "a Q:")
    assert [stop(tokenizer(text).input_ids) for text in texts] == [False, False, True, False, True]
    assert stop.reply(tokenizer("\n\na b Q: c\n\n").input_ids) == ("a b", True)
