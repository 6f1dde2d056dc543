"""Simulated models whose population metrics are known."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

RNG_STRATEGY = st.integers(0, 2**20).map(np.random.default_rng)


def simulate_binary_model(rng, count, margin, sharpness=2):
    """Returns confidence, correctness and NLL `[count]`.

    A `margin` of 10.8 gives 99% accuracy, and 3.3 gives 90%. A `sharpness` of 1 is perfectly calibrated.
    """
    log_odds = np.abs(rng.normal(margin, np.sqrt(2 * margin), count))
    is_correct = rng.random(count) < special.expit(log_odds)
    nll = np.logaddexp(0, np.where(is_correct, -1, 1) * sharpness * log_odds)
    return special.expit(sharpness * log_odds), is_correct, nll


def simulate_overconfident_model(rng, count):
    """Returns confidence and correctness `[count]`."""
    confidence = rng.beta(6, 1.5, count)
    return confidence, rng.random(count) < confidence**1.4


def simulate_predictions(rng, y_true, class_count, accuracy):
    """Returns `y_true` with the probability `accuracy`, and otherwise a uniformly random other class."""
    other_classes = (y_true + rng.integers(1, class_count, len(y_true))) % class_count
    return np.where(rng.random(len(y_true)) < accuracy, y_true, other_classes)


def measure_interval_coverage(true_value, estimate_fn, repeat_count=1000):
    """Returns the fraction of calls for which the interval of `estimate_fn(rng)` contains `true_value`."""
    rng = np.random.default_rng(0)
    return np.mean([low <= true_value <= high for _, low, high in (estimate_fn(rng) for _ in range(repeat_count))])
