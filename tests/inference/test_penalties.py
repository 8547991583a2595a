"""Penalties, biases and tokens' log-probabilities, against plain passes of the model."""

import exact
import pytest
import tiny
import torch

from lhts_hf import LLM, SamplingParams

PROMPT = [2, 3]
PENALTIES = {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3, "logit_bias": {4: 1.5}}


@pytest.fixture(scope="module")
def base():
    return tiny.base("llama", vocab_size=5, initializer_range=0.2)


def sample(base, **settings):
    llm = LLM(base, tokenizer=tiny.tokenizer())
    return llm.generate(" .", SamplingParams(seed=0, **settings))[0]


def test_particles_sample_the_penalized_model_and_report_the_plain_one(base):
    rows = exact.outputs(5, 3, tiny.END)
    table = exact.next_log_probs(base, PROMPT, rows)
    log_target = torch.zeros(len(rows), dtype=torch.float64)
    for place, row in enumerate(rows):
        for step, token in enumerate(row):
            scores = table[place, step].clone()
            scores[list({*PROMPT, *row[:step]})] *= 1.3
            for other in set(row[:step]):
                scores[other] -= 0.7 * row[:step].count(other) + 0.4
            scores[4] += 1.5
            log_target[place] += scores.log_softmax(0)[token] / 0.8
    particles = {"num_particles": 128, "long_horizon_temperature": 0.8, "length_policy": "exact"}
    pool = sample(base, max_new_tokens=3, **particles, **PENALTIES).pool
    places = [rows.index(tuple(member.tokens)) for member in pool]
    assert [member.weight for member in pool] == pytest.approx(log_target.softmax(0)[places].tolist(), abs=2e-3)
    plain = exact.log_probs(base, PROMPT, rows)[places]
    assert [member.log_p for member in pool] == pytest.approx(plain.tolist(), abs=1e-4)


@pytest.mark.parametrize("sampler", ["myopic", "vote", "beam", "particle_vote", "search"])
def test_every_member_of_a_pool_has_its_tokens_scores(base, sampler):
    for member in sample(base, sampler=sampler, max_new_tokens=6, logprobs=2, top_k=4, **PENALTIES).pool:
        table = exact.next_log_probs(base, PROMPT, [member.tokens])[0]
        assert [score.token for score in member.logprobs] == member.tokens
        for score, row in zip(member.logprobs, table, strict=True):
            assert score.log_prob == pytest.approx(float(row[score.token]), abs=1e-4)
            assert dict(score.top) == pytest.approx({int(t): float(row[t]) for t in row.topk(2).indices}, abs=1e-4)


def test_any_backend_scores_a_prompt_as_one_pass_does():
    backend = LLM(tiny.learned("llama"), tokenizer=tiny.tokenizer()).backend
    for temperature in (None, 0.5):
        slow = super(type(backend), backend).score_tokens([0, 5, 6, 7], 0, temperature)
        quick = backend.score_tokens([0, 5, 6, 7], 0, temperature)
        assert [score.log_prob for score in slow] == pytest.approx([score.log_prob for score in quick], abs=1e-4)


def test_ignore_eos_goes_on_to_the_limit(base):
    reply = sample(base, ignore_eos=True, logit_bias={tiny.END: 100}, max_new_tokens=4)
    assert (reply.tokens, reply.text, reply.finish_reason) == ([tiny.END] * 4, "", "length")


@pytest.mark.parametrize(
    "settings",
    [{"logit_bias": {"a": 1}}, {"presence_penalty": float("nan")}, {"repetition_penalty": 0}, {"logprobs": True}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SamplingParams(**settings)
