"""The coverage of the intervals of the expected cost, in seeded simulations with a rare and costly class."""

import numpy as np
import pytest
from scipy import special

from tfrobust.metrics.expected_cost import EXPECTED_COST
from tfrobust.stats.paired_comparison import estimate_paired_difference


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "miss_cost", "positive_weight"),
    [(10, 160, 20, 1), (10, 990, 200, 1), (10, 90, 50, 0.1), (60, 940, 5, 1)],
)
@pytest.mark.parametrize("miss_rates", [(0.02, 0.15), (0.3, 0.1), (0.5, 0.5), (0.9, 0.98)])
def test_intervals_cover_the_cost_and_the_paired_difference(
    positive_count, negative_count, miss_cost, positive_weight, miss_rates
):
    generator = np.random.default_rng(0)
    max_costs = np.repeat([float(miss_cost), 1.0], [positive_count, negative_count])
    weights = np.repeat([positive_weight, 1.0], [positive_count, negative_count])
    error_rates = np.repeat([miss_rates, (0.05, 0.04)], [positive_count, negative_count], axis=0).T
    first_cost, second_cost = np.average(error_rates * max_costs, axis=1, weights=weights)
    is_covered = []
    for _ in range(400):
        difficulties = generator.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], len(max_costs)).T
        first, second = (
            [costs, max_costs, weights] for costs in (special.ndtr(difficulties) < error_rates) * max_costs
        )
        _, low, high = EXPECTED_COST.estimate(first)
        _, paired_low, paired_high = estimate_paired_difference(EXPECTED_COST, first, second).estimate
        is_covered.append([low <= first_cost <= high, paired_low <= first_cost - second_cost <= paired_high])
    coverage, paired_coverage = np.mean(is_covered, axis=0)
    assert coverage >= 0.93
    assert paired_coverage >= 0.93
