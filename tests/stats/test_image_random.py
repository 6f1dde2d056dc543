"""Random streams that are keyed by image id."""

import numpy as np
from scipy import stats

from tfrobust.stats.image_random import ImageRandom


def test_consecutive_keys_and_forks_are_uniform_and_uncorrelated():
    random = ImageRandom(np.arange(5000, dtype=np.uint64))
    samples = np.hstack([random.draw_uniform(3), *(random.fork(salt).draw_uniform() for salt in (0, 1, "a"))])
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(np.hstack([samples[1:], samples[:-1]]).T) - np.eye(12)).max() < 0.06


def test_generator_depends_on_key_and_not_on_index():
    _, batch_generator = ImageRandom(np.array([2**64 - 1, 5], np.uint64)).fork(3).create_generators()
    [single_generator] = ImageRandom(np.array([5], np.uint64)).fork(3).create_generators()
    assert batch_generator.random() == single_generator.random()
