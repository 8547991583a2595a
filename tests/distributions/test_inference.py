import math
import re
from pathlib import Path

import emcee
import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Beta, Independent, MultivariateNormal, Normal
from torch.testing import assert_close

from lhts_hf import distributions as tempering

DATA = torch.tensor([0.3, 1.9, 1.2, 2.4], dtype=torch.float64)
COINS, COIN_PRIOR = torch.tensor([1.0, 1, 0, 1]).double(), Beta(*torch.tensor([3.0, 5]).double())


def normal_data(mean):
    return Normal(mean, 1).log_prob(DATA)


def coin_data(chance):
    return Bernoulli(chance).log_prob(COINS)


def assert_proportional(log_density, expected):
    points = torch.linspace(0.1, 0.9, 7, dtype=torch.float64)
    gaps = torch.stack([log_density(point) for point in points]) - expected(points)
    assert_close(gaps, gaps[0].expand(7), atol=1e-5, rtol=0)


@pytest.mark.parametrize("T", [0.3, 1, 2])
def test_each_posterior_is_the_conjugate_one(T):
    assert_proportional(tempering.tempered_posterior(coin_data, COIN_PRIOR, T), Beta(3 + 3 / T, 5 + 1 / T).log_prob)
    assert_proportional(tempering.cold_posterior(coin_data, COIN_PRIOR, T), Beta(1 + 5 / T, 1 + 5 / T).log_prob)
    precision = 1 / 4 + 2 * len(DATA) / T
    gibbs = tempering.gibbs_posterior(lambda mean: (DATA - mean) ** 2, Normal(0, 2), T)
    assert_proportional(gibbs, Normal(2 * DATA.sum() / T / precision, precision**-0.5).log_prob)


@pytest.mark.parametrize("T", [0.3, 2])
def test_a_cold_posterior_is_a_tempered_one_with_a_rescaled_gaussian_prior(T):
    def log_likelihood(weight):  # far from conjugate
        return Bernoulli(logits=(weight * DATA).sin()).log_prob(COINS)

    tempered = tempering.tempered_posterior(log_likelihood, Normal(0, 0.7), T)
    cold = tempering.cold_posterior(log_likelihood, Normal(0, 0.7 / T**0.5), T)
    assert_proportional(cold, lambda points: torch.stack([tempered(point) for point in points]))


def test_a_weight_counts_a_datum_that_many_times():
    weighted = tempering.tempered_posterior(
        lambda chance: tempering.weighted_log_likelihood(coin_data(chance), [2, 0, 0.6, 1]), COIN_PRIOR, 1
    )
    assert_proportional(weighted, Beta(3 + 3.0, 5 + 0.6).log_prob)
    assert tempering.weighted_log_likelihood(torch.tensor([-math.inf, -2]), [0, 3]) == -6
    for weights in (torch.ones(4, 1), [1, 1, 1, -1]):
        with pytest.raises(ValueError, match="weights"):
            tempering.weighted_log_likelihood(DATA, weights)


def test_an_existing_sampler_draws_the_cold_posterior_and_gradients_flow():
    log_density = tempering.cold_posterior(coin_data, COIN_PRIOR.expand((1,)), 0.5)
    sampler, start = emcee.EnsembleSampler(8, 1, log_density), np.linspace(0.05, 0.95, 8)[:, None]
    sampler.run_mcmc(emcee.State(start, random_state=np.random.RandomState(0).get_state()), 700)
    draws = sampler.get_chain(discard=100)
    assert (draws.mean(), draws.std()) == pytest.approx((0.5, Beta(11.0, 11.0).stddev.item()), abs=0.015)
    assert log_density(np.array([1.5])) == -math.inf
    assert_close(torch.autograd.functional.jacobian(log_density, torch.tensor([0.2]).double()).item(), 50 - 12.5)
    with pytest.raises(ValueError, match="one point at a time"):
        log_density(start)


@pytest.mark.parametrize(
    ("kl_weight", "prior"),
    [(0.3, Independent(Normal(torch.zeros(1), 0.5), 1)), (3, MultivariateNormal(torch.zeros(1), torch.eye(1) / 4))],
    ids=["exact KL", "sampled KL"],
)
def test_the_variational_optimum_is_the_tempered_posterior(kl_weight, prior):
    mean, log_std = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([mean, log_std], 0.1, (0.9, 0.99), maximize=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 400)
    for _ in range(400):
        optimizer.zero_grad()
        approximation = Independent(Normal(mean, log_std.exp()), 1)
        tempering.variational_objective(normal_data, approximation, prior, kl_weight, 16).backward()
        optimizer.step()
        schedule.step()
    precision = 4 + len(DATA) / kl_weight
    expected = float(DATA.sum()) / kl_weight / precision, precision**-0.5
    assert (mean.item(), log_std.exp().item()) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("scale", [1e-3, 0.5, 40])
def test_calibration_has_its_closed_form(scale):
    labels, expected = [1, 1, 1, 0], scale / math.log(3)  # three in four are right
    assert tempering.fit_calibration_temperature([scale] * 4, labels) == pytest.approx(expected)
    masked = torch.tensor([[7, 7 + scale, -math.inf]] * 4, dtype=torch.float64)
    assert tempering.fit_calibration_temperature(masked, labels) == pytest.approx(expected, rel=1e-3)


def test_calibration_recovers_a_known_temperature_and_the_plot_shows_it():
    logits = 2 * torch.randn(20_000, 5)
    labels = torch.distributions.Categorical(logits=logits).sample()
    temperature = tempering.fit_calibration_temperature(3 * logits, labels)
    assert temperature == pytest.approx(3, rel=0.03)
    _, before, after = tempering.reliability_plot(3 * logits, labels, temperature).axes[0].lines
    assert np.abs(np.diff(after.get_xydata())).max() < 0.03 < 0.2 < np.abs(np.diff(before.get_xydata())).max()


@pytest.mark.parametrize(
    ("labels", "cause"), [([1, 0], "classified correctly"), ([0, 1], "chance"), ([0, -100], "whole"), ([0], "shape")]
)
def test_calibration_without_an_answer_is_refused(labels, cause):
    with pytest.raises(ValueError, match=cause):
        tempering.fit_calibration_temperature([[0.0, 1], [2, 0]], labels)


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/distributions.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for example in re.findall("```python(.*?)```", page, re.DOTALL):
        exec(example, {})
    assert Path("reliability.png").exists()
