import exact
import pytest
import tiny
import torch
from torch.testing import assert_close

from lhts_hf import LHTSForCausalLM
from lhts_hf.lm.decoding import Decoder
from lhts_hf.lm.length import length_costs
from lhts_hf.lm.smc import systematic_ancestors

T, LENGTH = 0.4, 4
SMALL = {"vocab_size": 3, "bos_token_id": 1, "seed": 7, "initializer_range": 0.3}
ROWS = exact.outputs(3, LENGTH, tiny.END)
IDS = torch.tensor([[5, 6, 7]])


def small(kind, policy="exact"):
    untrained = kind == "untrained"
    model = LHTSForCausalLM.from_base(tiny.base(**SMALL)) if untrained else tiny.learned(kind=kind, size=0.02, **SMALL)
    model.config.length_policy = policy
    return model


def run(model, prompts, particles, pools, **options):
    options |= {"num_particles": particles, "num_return_sequences": pools, "return_dict_in_generate": True}
    options.setdefault("long_horizon_temperature", T)
    return model.generate(**tiny.pad(prompts, value=2), max_new_tokens=LENGTH, pad_token_id=tiny.END, **options)


def target(model, prompt, temperature=T):
    cost = float(length_costs(model.config, torch.tensor([temperature])))
    return exact.log_target(tiny.base(**SMALL), [1, *prompt], ROWS, temperature, cost)


@pytest.mark.parametrize(("kind", "policy"), [("untrained", "exact"), ("untrained", "neutral"), ("adapter", "neutral")])
def test_the_output_converges_to_the_target(kind, policy):
    model, distances = small(kind, policy), []
    for particles, pools in ((1, 3000), (8, 3000), (128, 2500)):
        samples = run(model, [[2]], particles, pools).sequences[:, 1:].tolist()
        distances.append(exact.distance([exact.cut(row, tiny.END) for row in samples], ROWS, target(model, [2])))
    assert distances[0] > distances[1] > distances[2]
    assert distances[0] > 0.12 > 0.06 > distances[2]


@pytest.mark.parametrize("kind", ["untrained", "adapter", "full"])
@pytest.mark.parametrize(("policy", "temperature"), [("exact", 1.0), ("neutral", 1.5)])
def test_z_hat_is_unbiased_for_each_padded_prompt_and_temperature(kind, policy, temperature):
    model, prompts, targets = small(kind, policy), [[2, 2, 1], [2]], [T, 0.6]
    output = run(model, prompts, 4, 4900, long_horizon_temperature=targets, temperature=temperature)
    for log_z, prompt, value in zip(output.log_normalizer.view(2, -1), prompts, targets, strict=True):
        ratios = (log_z - target(model, prompt, value).logsumexp(0)).exp()
        error = ratios.std() / 70
        assert abs(ratios.mean() - 1) < 4 * error < 0.1


def test_the_result_describes_the_pool():
    model = small("adapter")
    output = run(model, [[2, 2, 1], [2]], 5, 3)
    assert output.particles.shape[:2] == output.log_weights.shape == (6, 5)
    assert output.sequences[:, :3].tolist() == [[2, 2, 1]] * 3 + [[2, 2, 2]] * 3
    assert (output.particles == output.sequences[:, None]).all(-1).any(-1).all()
    assert_close(output.log_weights.logsumexp(1), torch.zeros(6), atol=1e-5, rtol=0)
    assert_close(output.effective_sample_size, 1 / (2 * output.log_weights).exp().sum(1))
    rows = [exact.cut(row, tiny.END) for row in output.sequences[3:, 3:].tolist()]
    assert_close(output.log_probs[3:].double(), exact.log_probs(tiny.base(**SMALL), [1, 2], rows), atol=1e-4, rtol=0)
    for row in output.particles[..., 3:].flatten(0, 1).tolist():
        assert set(row[len(exact.cut(row, tiny.END)) :]) <= {tiny.END}


@pytest.mark.parametrize("family", ["llama", "opt", "bloom", "gemma2"])
def test_the_cache_follows_resampling_in_each_family(family):
    model = tiny.learned(family)
    options = {"num_particles": 6, "max_new_tokens": 8, "eos_token_id": None, "return_dict_in_generate": True}
    output = model.generate(**tiny.pad([[5, 6, 7], [8]]), long_horizon_temperature=0.5, **options)
    expected = exact.log_probs(tiny.base(family), [tiny.START, 8], [output.sequences[1, 3:].tolist()])
    assert_close(output.log_probs[1:].double(), expected, atol=2e-3, rtol=0)


def test_each_prompt_is_encoded_once():
    model, shapes = small("untrained"), []
    model.reference().network.transformer.wte.register_forward_hook(lambda m, args, out: shapes.append(args[0].shape))
    run(model, [[2, 2, 1], [2]], 8, 3)
    assert shapes[0] == (2, 4)
    assert set(shapes[1:]) == {(48, 1)}


def test_systematic_resampling_keeps_each_count_within_one_of_its_expectation():
    log_weights = 2 * torch.randn(200, 7)
    counts = torch.nn.functional.one_hot(systematic_ancestors(log_weights, torch.rand(200)), 7).sum(1)
    assert ((counts - 7 * log_weights.softmax(1)).abs() < 1 + 1e-4).all()


def test_length_costs_are_the_mean_log_normalizer_and_are_then_frozen():
    base = tiny.base(initializer_range=1e-4)  # uniform, so log S is (1 - 1/T) log 64 at every step
    model, temperatures = LHTSForCausalLM.from_base(base), torch.tensor([0.05, 0.33, 1.0, 3.0])
    model.generate(IDS, num_particles=2, max_new_tokens=1)
    expected = (1 - 1 / temperatures) * torch.tensor(64.0).log()
    assert_close(length_costs(model.config, temperatures), expected, atol=0, rtol=1e-3)
    first = model.config.length_costs
    model.generate(IDS + 1, num_particles=2, max_new_tokens=1)
    assert model.config.length_costs is first


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}, {"repetition_penalty": 1.3}, {"min_new_tokens": 2}])
def test_options_that_change_the_target_warn(options):
    with pytest.warns(UserWarning, match=next(iter(options))):
        output = tiny.learned().generate(IDS, num_particles=3, max_new_tokens=3, **options)
    assert torch.equal(output[:, :3], IDS)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"streamer": object()}, {"do_sample": False}, {"temperature": 0}, {"output_scores": True}]
    + [{"num_particles": bad} for bad in (0, -1, 2.5, True)],
    ids=lambda options: next(iter(options)),
)
def test_options_that_cannot_work_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tiny.learned().generate(IDS, **{"num_particles": 2, **options})


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "opt", "gemma2"])
def test_an_opening_that_all_prompts_share_is_encoded_once_with_the_same_result(family):
    model, opening, fed = tiny.learned(family, max_position_embeddings=64), [0, *range(1, 20)], []
    prompts, temperatures = [[*opening, 5], [*opening, *range(20, 45)], [*opening, 7, 8]], torch.tensor([0.6, 0.6, 0.9])

    def body(input_ids, *args, **kwargs):
        fed.append(tuple(input_ids.shape))
        return model.policy().body(input_ids, *args, **kwargs)

    with torch.no_grad():
        decoder = Decoder(body, *tiny.pad(prompts).values(), temperatures)
        decoder.advance(torch.tensor([3, 3, 3]))
        for row, prompt in enumerate(prompts):
            ids = torch.tensor([[*prompt, 3]])
            alone = (
                model.policy().body(ids, torch.arange(ids.shape[1])[None], temperatures[row, None]).last_hidden_state
            )
            torch.testing.assert_close(decoder.hidden[row], alone[0, -1], atol=1e-3, rtol=1e-3)
    assert fed[:2] == [(2, 20), (3, 45 if family == "gemma2" else 25)]  # a sliding window does without
