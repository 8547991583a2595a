"""`sample_source="siblings"`: its optimum by enumeration, how far that is from the target, and real training."""

import math
from functools import cache
from itertools import pairwise

import exact
import pytest
import tiny
import torch
from torch.testing import assert_close

from lhts_hf import LHTSForCausalLM
from lhts_hf.core.estimators import SiblingEstimator
from lhts_hf.model.prefix import pad_left
from lhts_hf.sampling.length import length_costs
from lhts_hf.training import siblings

SIZE, LENGTH, T, PROMPT = 4, 4, 0.5, [1, 2]
ROWS = exact.outputs(SIZE, LENGTH, tiny.END)
SMALL = {"vocab_size": SIZE, "bos_token_id": 1, "seed": 7, "initializer_range": 0.3}
SETTINGS = {"sample_source": "siblings", "temperatures": [T], "max_new_tokens": LENGTH, "neutral_repeats": 0}
PREFIXES = sorted({row[:i] for row in ROWS for i in range(len(row))})


class Enumerated:
    """The method on the whole tree of outputs, in plain formulas. `discount` 0 is W = 0, and 1 is the exact W."""

    def __init__(self, cost=0.0, discount=1.0, least=0.02, repeats=False):
        table = exact.next_log_probs(tiny.base(**SMALL), PROMPT, ROWS) / T
        self.powered = {row[:i]: steps[i] for row, steps in zip(ROWS, table, strict=True) for i in range(len(row))}
        self.cost, self.discount, self.least, self.repeats = cost, discount, least, repeats
        self.future = cache(self._future)

    def log_m(self, prefix):
        return self.powered[prefix].log_softmax(0)

    def lookahead(self, prefix):
        if prefix not in self.powered:
            return 0.0
        reward = float(self.powered[prefix].logsumexp(0)) - self.cost
        pairs = list(pairwise([*PROMPT, *prefix]))
        return (min(reward, 0) if self.repeats and pairs[-1] in pairs[:-1] else reward) + self.future(prefix)

    def lookaheads(self, prefix):
        return torch.tensor([self.lookahead((*prefix, token)) for token in range(SIZE)], dtype=torch.float64)

    def _future(self, prefix):
        return self.discount * float((self.log_m(prefix) + self.lookaheads(prefix)).logsumexp(0))

    def candidates(self, prefix):
        m = self.log_m(prefix).exp()
        return (m >= self.least) | (m == m.max())

    def advantages(self, prefix, others=0.0):
        is_candidate, u = self.candidates(prefix), self.lookaheads(prefix)
        mean = self.log_m(prefix)[is_candidate].softmax(0) @ u[is_candidate]
        return torch.where(is_candidate, u - mean, others)

    def optimum(self, prefix, others=0.0):
        return (self.log_m(prefix) + self.advantages(prefix, others)).log_softmax(0)

    def proposal(self, prefix):
        is_candidate, m = self.candidates(prefix), self.log_m(prefix).exp()
        tilted = m * self.lookaheads(prefix).exp() * is_candidate
        return torch.where(is_candidate, tilted / tilted.sum() * m[is_candidate].sum(), m).log()

    @staticmethod
    def joint(conditional):
        table = {prefix: conditional(prefix) for prefix in PREFIXES}
        return torch.stack([sum(table[row[:i]][token] for i, token in enumerate(row)) for row in ROWS])

    def uniforms(self, row):
        """The random numbers that lead to this output: the candidates lie first, likeliest first."""
        found = []
        for i, token in enumerate(row):
            is_candidate, m = self.candidates(row[:i]), self.log_m(row[:i])
            order = sorted(range(SIZE), key=lambda k: (0, -m[k]) if is_candidate[k] else (1, k))
            chances = self.proposal(row[:i]).exp()[order]
            found.append(float((chances.cumsum(0) - chances / 2)[order.index(token)]))
        return found + [0.0] * (LENGTH - len(row))

    def every_output(self, trainer):
        """Sample one batch that holds each output once, with this W in place of the fitted one."""
        states = tiny.base(**SMALL).transformer
        with torch.no_grad():
            known = torch.stack([states(torch.tensor([[*PROMPT, *own]])).last_hidden_state[0, -1] for own in PREFIXES])
        values = torch.tensor([self.future(prefix) for prefix in PREFIXES])
        trainer._objective.estimator.predict_future = lambda states, *_: values[
            torch.cdist(states.chunk(2, 1)[0], known).argmin(1)
        ]
        prompts = pad_left([PROMPT] * len(ROWS), 1).at(torch.full((len(ROWS),), T))
        uniforms = torch.tensor([self.uniforms(row) for row in ROWS])
        batch = trainer._batches._sample(prompts, uniforms, torch.ones(len(ROWS), dtype=torch.bool))
        assert batch.targets.tolist() == [token for row in ROWS for token in row]
        return batch


def ready(folder, kind="adapter", **settings):
    model = tiny.learned(kind=kind, size=0.05, start_token_id=1, **SMALL)
    trainer = tiny.trainer(folder, model, [{"input_ids": PROMPT}], **SETTINGS | settings)
    model.config.length_costs = {"temperatures": [T, 0.9], "costs": [-0.4, -0.05]}
    return trainer, float(length_costs(model.config, torch.tensor([T])))


@pytest.mark.parametrize(("kind", "repeats"), [("adapter", 0), ("full", 2)])
def test_the_loss_is_each_steps_distance_from_m_times_the_exponential_of_the_advantage(
    tmp_path, monkeypatch, kind, repeats
):
    """The two differ by a constant, so that distribution is the optimum, wherever the replies were drawn from."""
    monkeypatch.setattr(siblings, "_LEAST_PROBABILITY", 0.1)  # so that many tokens are no candidates
    trainer, cost = ready(tmp_path, kind, neutral_repeats=repeats, chunk_size=7)
    monkeypatch.setattr(SiblingEstimator, "CORRECTION", 0)
    plain = Enumerated(cost, least=0.1, repeats=bool(repeats))
    trainer._objective.estimator.others.state["sums"][:, 0, 0] = torch.tensor([-0.3, 1])
    batch = plain.every_output(trainer)
    assert (batch.scores.siblings.drawn == SIZE).any()
    assert_close(batch.scores.log_proposal.sum(1).double(), plain.joint(plain.proposal), atol=1e-4, rtol=0)

    model = trainer.model
    ids = torch.tensor([[*PROMPT, *row, *[0] * (LENGTH - len(row))] for row in ROWS])
    table = model(ids, long_horizon_temperature=T).logits[:, 1:-1].log_softmax(-1)
    log_q = torch.stack([table[place, i] for place, row in enumerate(ROWS) for i in range(len(row))])
    optima = {prefix: plain.optimum(prefix, -0.3) for prefix in PREFIXES}
    optimum = torch.stack([optima[row[:i]] for row in ROWS for i in range(len(row))])
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad((log_q.exp() * (log_q - optimum)).sum(1).mean(), weights)
    found = torch.autograd.grad(trainer.compute_loss(model, {"lhts_batch": batch}), weights)
    assert max(part.abs().max() for part in expected) > 0.01
    assert_close(found, expected, atol=2e-5, rtol=2e-3)


def mean_advantages(trainer, plain):
    """At each prefix, average the advantages over the replies that the teacher goes on to write."""
    batch = plain.every_output(trainer)
    bonuses = trainer._objective.estimator.weights(batch.scores).bonuses
    by_token = torch.zeros(len(bonuses.tokens), SIZE).scatter_add_(1, *bonuses).double()
    steps = [(PREFIXES.index(row[:i]), place) for place, row in enumerate(ROWS) for i in range(len(row))]
    prefixes, places = torch.tensor(steps).T
    chances = plain.joint(plain.proposal).exp()[places, None]
    sums = torch.zeros(len(PREFIXES), SIZE + 1).double()
    sums.index_add_(0, prefixes, chances * torch.cat([by_token, chances**0], 1))
    return sums[:, :-1] / sums[:, -1:]


@pytest.mark.parametrize("share", [SiblingEstimator.CORRECTION, 1.0])
def test_the_correction_restores_its_share_of_what_w_misses(tmp_path, monkeypatch, share):
    """With W = 0 and no fading, what W misses is all that the teacher's later steps earn."""
    monkeypatch.setattr(siblings, "_LEAST_PROBABILITY", 0)
    monkeypatch.setattr(SiblingEstimator, "CORRECTION", share)
    monkeypatch.setattr(SiblingEstimator, "CORRECTION_TRACE", 1)
    trainer, cost = ready(tmp_path, horizon=LENGTH)
    plain = Enumerated(cost, discount=0, least=0)

    def missed(prefix):
        if prefix not in plain.powered:
            return 0.0
        return float(
            (plain.log_m(prefix) + plain.lookaheads(prefix)).logsumexp(0) + plain.proposal(prefix).exp() @ after(prefix)
        )

    def after(prefix):
        return torch.tensor([missed((*prefix, token)) for token in range(SIZE)]).double()

    expected = torch.stack([plain.advantages(prefix) + share * after(prefix) for prefix in PREFIXES])
    assert after(()).std() > 0.1
    assert_close(mean_advantages(trainer, plain), expected, atol=1e-3, rtol=0)


def test_a_token_that_is_no_candidate_gets_its_share_of_its_own_advantage(tmp_path, monkeypatch):
    monkeypatch.setattr(siblings, "_LEAST_PROBABILITY", 0.1)
    trainer, cost = ready(tmp_path)
    trainer._objective.estimator.others.state["sums"][:, 0, 0] = torch.tensor([-0.3, 1])
    plain = Enumerated(cost, discount=0, least=0.1)
    found = mean_advantages(trainer, plain)
    last = [prefix for prefix in PREFIXES if len(prefix) == LENGTH - 2]  # After their children, W misses nothing.
    assert any(not plain.candidates(prefix).all() for prefix in last)
    for prefix in last:
        is_candidate, u = plain.candidates(prefix), plain.lookaheads(prefix)
        own = u - plain.log_m(prefix)[is_candidate].softmax(0) @ u[is_candidate] + 0.3
        expected = torch.where(is_candidate, own, SiblingEstimator.CORRECTION * own)
        assert_close(found[PREFIXES.index(prefix)], expected, atol=1e-3, rtol=0)


def test_w_reads_the_last_state_and_one_from_two_thirds_of_the_way_up(tmp_path):
    base = tiny.base(num_hidden_layers=3)
    settings = {"sample_source": "siblings", "length_policy": "exact", "samples_per_prompt": 1}
    trainer = tiny.trainer(tmp_path, base, [{"input_ids": PROMPT}], **settings)
    (inputs,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")
    layers = trainer.model.reference().network(inputs["input_ids"][:, :-1], output_hidden_states=True).hidden_states
    middle = layers[2] / layers[2].square().mean(-1, keepdim=True).add(torch.finfo().eps).sqrt()
    expected = torch.cat([layers[3], middle], -1)[inputs["lhts_batch"].live]
    assert_close(inputs["lhts_batch"].scores.siblings.states, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("horizon", "discount"), [(LENGTH, 1.0), (3, 0.5), (2, 0.0)])
def test_the_true_value_is_the_fixed_point_of_what_w_is_fitted_to(tmp_path, monkeypatch, horizon, discount):
    monkeypatch.setattr(siblings, "_LEAST_PROBABILITY", 0)
    trainer, cost = ready(tmp_path, horizon=horizon)
    plain = Enumerated(cost, discount, least=0)
    targets = trainer._objective.estimator.future_targets(plain.every_output(trainer).scores)
    expected = torch.tensor([plain.future(row[:i]) for row in ROWS for i in range(len(row))])
    assert_close(targets, expected, atol=1e-4, rtol=0)


def test_the_optimum_is_the_target_if_w_is_exact_and_this_far_from_it_otherwise():
    """docs/method.md gives these distances."""
    base = tiny.base(**SMALL)
    target = exact.log_target(base, PROMPT, ROWS, T)
    methods = [Enumerated(least=0), Enumerated(), Enumerated(discount=22 / 23), Enumerated(discount=0)]
    distances = [exact.kl(method.joint(method.optimum), target) for method in methods]
    distances.append(exact.kl(exact.log_probs(base, PROMPT, ROWS, T), target))
    assert distances[0] == pytest.approx(0, abs=1e-9)
    assert distances[1:] == pytest.approx([0.0006, 0.0012, 0.191, 0.570], rel=0.03)


@pytest.mark.parametrize(("kind", "rate"), [("full", 3e-3), ("adapter", 1e-2)])
def test_training_over_a_range_comes_near_the_target(tmp_path, kind, rate):
    model = LHTSForCausalLM.from_base(tiny.base(**SMALL))
    settings = {**SETTINGS, "temperatures": None, "temperature_range": (T, 1.0), "max_steps": 30}
    settings |= {"per_device_train_batch_size": 16, "learning_rate": rate, "length_policy": "exact"}
    parts = {"peft_config": tiny.lora(r=4, lora_alpha=8)} if kind == "adapter" else None
    tiny.trainer(tmp_path, model, [{"input_ids": PROMPT}] * 128, parts=parts, **settings).train()
    for temperature in (T, 0.55):
        target = exact.log_target(tiny.base(**SMALL), PROMPT, ROWS, temperature)
        own = exact.kl(exact.log_probs(model.eval(), PROMPT, ROWS, long_horizon_temperature=temperature), target)
        myopic = exact.kl(exact.log_probs(tiny.base(**SMALL), PROMPT, ROWS, temperature), target)
        assert own < myopic / 10


def test_a_family_that_takes_no_tree_gets_the_same_gradients_from_plain_rows(tmp_path, monkeypatch):
    def gradients():
        recorder = tiny.Gradients()
        settings = {"sample_source": "siblings", "optim": "sgd", "temperatures": [0.5, 1.0], "length_policy": "exact"}
        tiny.trainer(tmp_path, tiny.learned("llama"), tiny.rows(), parts={"callbacks": [recorder]}, **settings).train()
        return recorder.steps

    as_tree = gradients()
    for module in ("training.batches", "backends.torch.predictor"):
        monkeypatch.setattr(f"lhts_hf.{module}.takes_trees", lambda network: False)
    assert_close(gradients(), as_tree, atol=1e-4, rtol=2e-3)


@pytest.mark.parametrize("settings", [{"horizon": 1}, {"max_new_tokens": 1}, {"stop_strings": ["a"]}])
def test_a_token_with_nothing_ahead_of_it_has_no_lookahead(tmp_path, settings):
    parts = {"processing_class": tiny.tokenizer()}
    settings = {"sample_source": "siblings", "length_policy": "exact", "samples_per_prompt": 8, **settings}
    trainer = tiny.trainer(tmp_path, None, tiny.rows(), parts=parts, temperatures=[1.5], **settings)
    compared = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")[0][0][
        "lhts_batch"
    ].scores.siblings
    is_last = compared.log_myopic > -math.inf
    if "stop_strings" in settings:
        is_last &= compared.tokens == tiny.tokenizer().convert_tokens_to_ids("a")
        assert compared.lookaheads.any()
    assert is_last.any()
    assert not compared.lookaheads[is_last].any()


def test_a_run_resumes_to_the_same_weights_and_accumulation_equals_one_batch(tmp_path):
    def run(name, resume=None, **settings):
        settings |= {"sample_source": "siblings", "temperature_range": (0.5, 1.0), "max_steps": 3, "optim": "sgd"}
        settings["length_policy"] = "exact"
        trainer = tiny.trainer(
            tmp_path / name, tiny.base(), tiny.rows(), save_strategy="steps", save_steps=2, **settings
        )
        trainer.train(resume)
        return trainer.model.state_dict(), trainer._objective.state_dict()

    unbroken = run("unbroken")
    assert unbroken[1]["linear.weights"].any()
    assert unbroken[1]["network.average"][-1] != 0
    assert unbroken[1]["others.sums"].any()
    assert_close(run("resumed", str(tmp_path / "unbroken/checkpoint-2")), unbroken, atol=0, rtol=0)
    assert_close(
        run("split", per_device_train_batch_size=2, gradient_accumulation_steps=4), unbroken, atol=2e-4, rtol=2e-3
    )
