import numpy as np


def assert_weights_equal(actual_weights, expected_weights):
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
