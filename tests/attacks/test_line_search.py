import numpy as np

from tfrobust.attacks.line_search import bisect_paths


def test_bisection_is_an_upper_bound_within_tolerance():
    expected = np.exp2(np.random.default_rng(0).uniform(-8, 1, 200))
    actual = bisect_paths(lambda rows, fractions: fractions >= expected[rows], len(expected))
    np.testing.assert_array_equal(np.isinf(actual), expected > 1)
    assert (actual >= expected).all()
    assert (actual / expected)[expected <= 1].max() <= 2 ** (1 / 16) + 1e-6
