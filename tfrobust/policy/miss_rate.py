"""Thresholds that bound the miss rate of a class, by Neyman-Pearson classification (Tong et al. 2018)."""

import numpy as np

from tfrobust.policy.thresholds import get_max_failure_count, get_rounding_tolerance


def fit_min_log_odds(log_odds: np.ndarray, is_positive: np.ndarray, max_miss_rate: float, alpha: float) -> float:
    """Returns a threshold that at most `max_miss_rate` of a class's inputs fall below, with confidence 1 − `alpha`.

    For n positives, the highest such threshold is the (k+1)-th lowest of their log odds, where k is the largest count
    with P(Binomial(n, `max_miss_rate`) ≤ k) ≤ `alpha`. Any lower one is valid too. A positive threshold, which flags
    less than the model's own decision does, is therefore lowered toward 0 as far as that flags no further negative.

    Args:
        log_odds: The model's log odds `[N]` of the class. They must not depend on any label of these images.
        is_positive: Whether each image has that class, `[N]`.
        max_miss_rate: The bound on the miss rate.
        alpha: The significance level.

    Raises:
        ValueError: There are fewer positives than `thresholds.get_min_accepted_count`.

    Examples:
        >>> round(fit_min_log_odds(np.arange(-100.0, 0), np.ones(100, bool), 0.05, 0.05), 2)
        -99.0
    """
    positives = np.sort(log_odds[is_positive])
    if (max_miss_count := get_max_failure_count(len(positives), max_miss_rate, alpha)) < 0:
        raise ValueError(f"{len(positives)} positives are too few for max_miss_rate={max_miss_rate:g}.")
    order_statistic = float(positives[max_miss_count])
    # Inputs that tie with the order statistic, as in a quantized model, must be flagged in every runtime.
    max_threshold = order_statistic - get_rounding_tolerance(order_statistic)
    max_negative = float(log_odds[~is_positive & (log_odds < max_threshold)].max(initial=0))
    return min(max_threshold, max_negative + get_rounding_tolerance(max_negative))
