import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust.stats.estimators import MEDIAN
from tfrobust.stats.guided_median import compute_guided_median, estimate_guided_median
from tfrobust.stats.paired_comparison import estimate_paired_difference

GUIDE_ERRORS = {
    "small": lambda generator, logs: generator.normal(0, 0.1, len(logs)),
    "heteroscedastic": lambda generator, logs: generator.normal(0, 0.3, len(logs)) * np.exp(logs / 2),
    "heavy-tailed": lambda generator, logs: 0.15 * generator.standard_t(1.5, len(logs)),
    "sometimes infinite": lambda generator, logs: np.where(generator.random(len(logs)) < 0.1, np.inf, 0),
    "anticorrelated": lambda generator, logs: -2 * logs,
}


def mask_values(values, known_count=64):
    return np.where(np.arange(len(values)) < known_count, values, np.nan)


@pytest.mark.parametrize("error", GUIDE_ERRORS)
def test_interval_coverage_for_any_guide_error(error):
    generator = np.random.default_rng(0)
    is_covered = []
    for _ in range(500):
        values = generator.exponential(1, 384)
        guides = np.log(values) + GUIDE_ERRORS[error](generator, np.log(values))
        estimate = estimate_guided_median(mask_values(values), guides)
        is_covered.append(estimate.low <= np.log(2) <= estimate.high)
    assert np.mean(is_covered) >= 0.93


@pytest.mark.parametrize(("noise", "effective_count"), [(0, 384), (1e3, 64)])
def test_interval_width_matches_effective_sample_size(noise, effective_count):
    generator = np.random.default_rng(0)
    widths = []
    for _ in range(100):
        values = generator.random(384)
        estimate = estimate_guided_median(mask_values(values), values + noise * generator.normal(size=384))
        widths.append(estimate.high - estimate.low)
    assert 0.95 < np.mean(widths) / (1.96 / np.sqrt(effective_count)) < 1.35


@given(st.integers(0, 1000), st.sampled_from([1, 5, 31, 32, 80, 100]))
def test_estimate_depends_only_on_guide_ranks(seed, known_count):
    generator = np.random.default_rng(seed)
    values = mask_values(generator.integers(1, 20, 100).astype(float), known_count)
    guides = generator.integers(0, 9, 100)
    estimate = estimate_guided_median(values, guides)
    assert estimate == estimate_guided_median(values, np.exp(guides))
    assert estimate.low <= estimate.value <= estimate.high
    assert estimate.value == compute_guided_median(values, guides)
    if known_count in (1, 5, 31, 100):
        assert estimate.value == np.nanmedian(values)


def test_false_positive_rate_with_unequal_known_counts():
    generator = np.random.default_rng(0)
    is_significant = []
    for _ in range(12):
        model_logs = generator.normal(0, 1, 200) + generator.normal(0, 0.3, (2, 200))
        first, second = (
            [mask_values(np.exp(logs), known_count), logs + generator.normal(0, 0.2, 200)]
            for logs, known_count in zip(model_logs, (40, 64), strict=True)
        )
        is_significant.append(estimate_paired_difference(MEDIAN, first, second).score > 1.96)
    assert sum(is_significant) <= 2
