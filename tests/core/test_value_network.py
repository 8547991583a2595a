import torch
from torch.testing import assert_close

from lhts_hf.core.value_network import ValueNetwork


def draw(generator, rows=256):
    """Features far from 0 and of unequal spread, and a target that no linear function of them explains."""
    plain = torch.randn(rows, 3, generator=generator)
    factors = torch.rand(rows, generator=generator)
    return plain * torch.tensor([1, 30, 0.1]) + 100, factors, factors * plain[:, 0] * plain[:, 1]


def test_it_starts_at_zero_and_learns_a_product_of_features():
    generator = torch.Generator().manual_seed(0)
    network = ValueNetwork(3)
    features, factors, targets = draw(generator, 2000)
    assert not network.predict(features, factors).any()
    for _ in range(400):
        network.observe(*draw(generator))
        network.commit(lambda sums: sums)
    assert (network.predict(features, factors) - targets).square().mean() < 0.1 * targets.square().mean()


def test_a_step_does_not_depend_on_how_its_rows_are_split_and_an_empty_one_changes_nothing():
    generator = torch.Generator().manual_seed(0)
    whole, split = ValueNetwork(3), ValueNetwork(3)
    for _ in range(5):
        batch = draw(generator)
        whole.observe(*batch)
        before = split.predict(*batch[:2])
        for part in zip(*(values.split(100) for values in batch), strict=True):
            split.observe(*part)
        assert_close(split.predict(*batch[:2]), before, atol=0, rtol=0)
        for network in (whole, split, split):
            network.commit(lambda sums: sums)
    assert_close(split.state, whole.state, atol=1e-4, rtol=1e-3)
