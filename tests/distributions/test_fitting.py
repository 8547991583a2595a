import math

import pytest
import temper_densities
import torch
from torch import nn
from torch.distributions import Gamma, Normal
from torch.testing import assert_close

from lhts_hf.distributions import fit_tempered


class Gaussian(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.mean, self.log_std = nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.zeros(shape))

    def forward(self):
        return Normal(self.mean, self.log_std.exp())


@pytest.mark.parametrize("name", temper_densities.MODELS)
def test_by_quadrature_the_fit_is_far_closer_than_any_prior_variance(name):
    densities = temper_densities.compare(name, 500)
    untempered, exact, shrunk, fitted = (
        temper_densities.divergence(densities["target"], d) for d in densities.values()
    )
    assert abs(exact) < 1e-5
    assert 0 < fitted < 0.08
    assert 3 * fitted < shrunk <= untempered


@pytest.mark.parametrize("temperature", [0.25, 1.3])
def test_a_gaussian_takes_the_moments_of_the_closed_form(temperature):
    shape = 5 / temperature + 1
    fitted = fit_tempered(Gaussian(), Gamma(6.0, 5.0), temperature=temperature, steps=500, learning_rate=0.05)()
    assert_close(fitted.mean.item(), shape * temperature / 5, rtol=0.02, atol=0)
    assert_close(fitted.stddev.item(), shape**0.5 * temperature / 5, rtol=0.03, atol=0)


def test_the_default_reference_stays_where_the_model_began():
    fitted = fit_tempered(Gaussian(), temperature=0.25, steps=300, learning_rate=0.03)
    assert fitted.log_std.exp().item() == pytest.approx(0.5, rel=0.03)


def test_mistakes_are_named():
    model = Gaussian()
    with pytest.raises(ValueError, match="one number for each whole sample"):
        fit_tempered(Gaussian(1), temperature=0.5)
    with pytest.raises(ValueError, match="shares weights"):
        fit_tempered(model, model, temperature=0.5)
    with pytest.raises(TypeError, match="`temper`"):
        fit_tempered(Normal(0, 1), temperature=0.5)
    with pytest.raises(FloatingPointError, match="log_weight_clip"):
        fit_tempered(model, temperature=1e-4, log_weight_clip=math.inf)
    assert model.mean == 0
    with pytest.warns(UserWarning, match="effective sample size"):
        fit_tempered(model, temperature=50, log_weight_clip=50, steps=3, batch_size=100_000)
