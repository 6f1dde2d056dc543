import numpy as np
import pytest

from tfrobust.data.loading import open_source
from tfrobust.exporting.held_out import sample_fitting_indices


def test_fitting_sample_has_equal_inclusion_probability():
    labels = np.r_[np.zeros(400, int), np.arange(1, 101)]
    dataset = open_source((np.random.default_rng(0).random((500, 2, 2, 1)), labels)).read("test")
    draws = [sample_fitting_indices(dataset, 100, seed) for seed in range(200)]
    assert {len(set(indices)) for indices in draws} == {100}
    assert {np.sum(labels[indices] == 0) for indices in draws} == {80}
    assert np.bincount(np.concatenate(draws), minlength=500) / 200 == pytest.approx(0.2, abs=0.12)
