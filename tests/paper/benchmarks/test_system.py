import exact
import pytest
import tiny

from lhts_hf.paper.benchmarks.system import System

PROMPTS = [[0, 1, 2, 1], [0, 2]]


@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_samples_and_scores_match_enumeration(kind):
    model, rows = tiny.learned(kind=kind, vocab_size=4, size=0.1), exact.outputs(4, 2, tiny.END)
    system, own = System(model, None, 0.6), {"long_horizon_temperature": 0.6}
    outputs = system.generate([PROMPTS[0]] * 4000 + PROMPTS, [2.0] * 4000 + [0, 0], 2, [], 0)
    expected = exact.log_probs(model, PROMPTS[0], rows, 2.0, **own)
    assert exact.distance([output.tokens for output in outputs[:4000]], rows, expected) < 0.03
    for prompt, output in zip(PROMPTS, outputs[4000:], strict=True):
        steps = exact.next_log_probs(model, prompt, [output.tokens], **own)[0]
        assert output.tokens == steps.argmax(-1).tolist()
        assert output.log_prob == pytest.approx(float(steps.amax(-1).sum()), abs=1e-4)
    endings, reference = [[3], [1, 3, 2]], model.reference().network
    scores = [float(exact.log_probs(reference, p, [ending])) for p, ending in zip(PROMPTS, endings, strict=True)]
    assert system.reference_log_probs(PROMPTS, endings) == pytest.approx(scores, abs=1e-4)


def test_stop_tokens_end_an_output_and_suppressed_ones_never_appear():
    model = tiny.learned(vocab_size=4, size=0.05, initializer_range=0.1)
    model.generation_config.suppress_tokens = [3]
    outputs = System(model, None, 1.0).generate(PROMPTS * 50, [1.0] * 100, 9, [2], 0)
    assert {token for output in outputs for token in output.tokens[:-1]} == {1}
    assert {output.tokens[-1] for output in outputs} >= {tiny.END, 2}


def test_a_long_prompt_keeps_its_end_and_its_text_stays_text():
    tokenizer = tiny.tokenizer()
    system = System(tiny.learned(), tokenizer, 1.0)
    assert system.decode(system.encode("a" * 99 + "<end>", 8)) == "a" * 34 + "<end>"
    assert system.shortened == 1
