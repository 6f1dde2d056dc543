"""The risk-coverage curve: the error rate of a model that abstains on its least confident inputs."""

import math

import numpy as np

from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals


def compute_risks(confidence: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Computes the error rate r_k of the k most confident images, for k from 1 to N (El-Yaniv and Wiener 2010).

    Images with equal `confidence` `[N]` are all assigned their mean error.

    Examples:
        >>> compute_risks(np.array([0.6, 0.9, 0.7, 0.8]), np.array([True, True, False, True])).round(2).tolist()
        [0.0, 0.0, 0.33, 0.25]
    """
    _, tie_indices, tie_sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie_indices, ~is_correct) / tie_sizes, tie_sizes)
    return errors.cumsum() / np.arange(1, len(errors) + 1)


def compute_aurc_influences(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[float, np.ndarray]:
    """Computes the AURC Σ r_k / N, and each image's influence value: Σ (error − r_k)/k over the k that include it.

    Examples:
        >>> compute_aurc_influences(np.array([0.9, 0.6]), np.array([True, False]))
        (0.25, array([-0.25,  0.25]))
    """
    risks = compute_risks(confidence, is_correct)
    inverse_ranks = 1 / np.arange(1, len(confidence) + 1)
    _, tie_indices, tie_sizes = np.unique(-confidence, return_inverse=True, return_counts=True)

    def sum_from_rank(terms: np.ndarray) -> np.ndarray:
        """Returns the sum of `terms` from each image's rank onward, averaged over tied ranks."""
        return (np.add.reduceat(terms[::-1].cumsum()[::-1], tie_sizes.cumsum() - tie_sizes) / tie_sizes)[tie_indices]

    return float(risks.mean()), ~is_correct * sum_from_rank(inverse_ranks) - sum_from_rank(risks * inverse_ranks)


def estimate_aurc(confidence: np.ndarray, is_correct: np.ndarray) -> Estimate:
    """Estimates the area under the risk-coverage curve (Geifman et al. 2019), with a gamma interval.

    The upper bound allows for one unseen error at the median of `confidence` `[N]`.

    Examples:
        >>> estimate_aurc(np.array([0.9, 0.6]), np.array([True, False])).value
        0.25
    """
    value, influences = compute_aurc_influences(confidence, is_correct)
    increment = max(math.log(2), float(influences.max())) / len(confidence)
    return intervals.compute_gamma_interval(value, float(influences.var()) / len(confidence), increment, max_value=1.0)


AURC = Estimator(interval_fn=estimate_aurc, influence_fn=compute_aurc_influences)
