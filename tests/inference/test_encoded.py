from dataclasses import replace
from itertools import count

import pytest
import tiny

from lhts_hf import LHTSForCausalLM
from lhts_hf.evaluation.samples import BeamSampler, ParticleSampler, Sampler
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.inference.encoded import EncodedPrompts

PROMPTS = [[0, 5, 6, 7, 3], [0, 4], [0, 9, 8, 2], [0, 4], [0], [0, 8, 1, 1, 4, 6]]
SAMPLERS = [Sampler(None, 0.0), BeamSampler(3), ParticleSampler(0.5, 3, steered=False), Sampler(None, 1.0)]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_every_sampler_writes_what_it_writes_alone(family, kind):
    model = tiny.learned(family, kind, initializer_range=0.3)
    alone = Engine(model, 6, [1])
    sharing = replace(alone, encode=EncodedPrompts(model, PROMPTS))
    for sampler in [*SAMPLERS, Sampler(0.6), Sampler(0.6, scored=False), ParticleSampler(0.6, 3)]:
        for part in (PROMPTS, PROMPTS[1:4], PROMPTS[4:5], PROMPTS[::-2]):
            expected, found = (engine.sample(part, sampler, 2) for engine in (alone, sharing))
            assert found.tokens == expected.tokens
            assert found.log_probs == pytest.approx(expected.log_probs, abs=1e-3)


def test_a_cache_with_a_window_is_not_shared():
    model = LHTSForCausalLM.from_base(tiny.base("mistral", num_key_value_heads=1, sliding_window=3))
    alone = Engine(model, 6, [1])
    sharing = replace(alone, encode=EncodedPrompts(model, PROMPTS))
    assert sharing.sample(PROMPTS[:3], SAMPLERS[0]).tokens == alone.sample(PROMPTS[:3], SAMPLERS[0]).tokens


def test_prompts_are_read_once_and_each_sampler_is_charged_for_its_own(monkeypatch):
    model = LHTSForCausalLM.from_base(tiny.base())
    widths = []
    embeddings = model.reference().network.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda module, inputs: widths.append(inputs[0].shape[1]))
    monkeypatch.setattr("lhts_hf.inference.encoded.time.perf_counter", count(step=10).__next__)
    encoded = EncodedPrompts(model, PROMPTS)
    for sampler in SAMPLERS:
        Engine(model, 3, [], encode=encoded).sample(PROMPTS[:3], sampler)
    assert [width for width in widths if width > 1] == [6]
    assert encoded.seconds_saved == len(SAMPLERS) * 3 * (10 / 5) - 10  # 5 distinct prompts took one tick
