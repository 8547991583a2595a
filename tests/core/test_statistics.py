import pytest
import torch

from lhts_hf.core.statistics import RunningMean, RunningRidge
from lhts_hf.core.temperatures import TemperatureSchedule


def test_a_mean_is_fixed_until_it_is_committed():
    mean, group = RunningMean(2), torch.tensor([0, 0])
    mean.observe(torch.tensor([1.0, 3.0]), group)
    assert mean.means(group, default=7).tolist() == [7, 7]
    mean.commit(torch.clone)
    assert mean.means(torch.tensor([0, 1]), default=7).tolist() == [2, 7]


def test_a_rare_or_new_index_borrows_from_its_neighbours():
    mean, index = RunningMean(1, 64, min_count=10), torch.tensor([0] * 50 + [30] * 50 + [31])
    mean.observe(torch.tensor([-5.0] * 50 + [2.0] * 50 + [53.0]), torch.zeros_like(index), index)
    mean.commit(torch.clone)
    asked = torch.tensor([0, 30, 31, 34, 5000])
    found = mean.means(torch.zeros_like(asked), asked).tolist()
    assert found[:3] == [-5, 2, 3]
    assert found[3:] == pytest.approx([3, 3], abs=0.1)


def test_ridge_recovers_a_line_beside_a_huge_constant_feature():
    features, factors = torch.randn(5000, 3) + torch.tensor([0, 0, 300]), torch.rand(5000) - 0.3
    targets = factors * (features @ torch.tensor([1.0, -2.0, 0.5]) - 148)
    ridge = RunningRidge(3)
    ridge.observe(features, factors, targets)
    ridge.commit(torch.clone)
    torch.testing.assert_close(ridge.predict(features, factors), targets, atol=0.05, rtol=0)
    assert not ridge.learning


def test_a_set_is_drawn_evenly_and_a_range_by_its_distance_from_one():
    uniforms = (torch.arange(3000) + 0.5) / 3000
    values, counts = TemperatureSchedule([1.0, 0.5, 0.75], False).draw(uniforms).unique(return_counts=True)
    assert (values.tolist(), counts.tolist()) == ([0.5, 0.75, 1.0], [1000] * 3)
    schedule = TemperatureSchedule([0.5, 1.0], True)
    drawn = schedule.draw(uniforms)
    assert 0.5 <= drawn.min() < drawn.max() <= 1
    # The integral of 1/T - 1 is 0.1555 from 0.5 to 0.75, and 0.1931 up to 1. The floor adds 0.0012.
    assert (drawn < 0.75).float().mean() == pytest.approx(0.1555 / 0.1943, abs=0.003)
    assert schedule.bins(torch.tensor([0.5, 0.59, 0.61, 1.0])).tolist() == [0, 0, 1, 4]
