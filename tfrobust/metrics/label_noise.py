"""Detection of label errors from predicted probabilities."""

import numpy as np
from scipy import optimize, special

_MAX_FIT_VALUE_COUNT = 2**20
_LOG_TEMPERATURE_BOUNDS = (np.log(0.2), np.log(5.0))
_NOISE_LOG_ODDS_BOUNDS = (-12.0, -0.5)


def _to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Returns the logarithms of `probabilities` `[N,K]`, shifted so that the maximum of each row is 0."""
    logits = np.log(np.maximum(probabilities, 1e-30), dtype=np.float64)
    return logits - logits.max(axis=1, keepdims=True)


def _compute_label_probabilities(logits: np.ndarray, labels: np.ndarray, temperature: float) -> np.ndarray:
    """Returns softmax(`logits` / `temperature`) at each of `labels`, for `logits` from `_to_logits`."""
    weights = np.exp(logits / temperature)
    return weights[np.arange(len(labels)), labels] / weights.sum(axis=1)


def compute_label_error_probabilities(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Computes the posterior probability `[N]` that each label is incorrect.

    The true class follows q = softmax(ln p / T), and a fraction ε of the labels is replaced by another class uniformly
    (Angluin and Laird 1988). A label y then has the likelihood (1−ε)·q_y + ε·(1−q_y)/(K−1), and the posterior is the
    second term's fraction of it. T and ε are fitted by maximum likelihood, so that ordinary misclassifications are not
    attributed to the labels.

    Args:
        probabilities: The predicted probabilities p `[N,K]`, from models that were not trained on these labels.
        labels: The labels y `[N]`.

    Examples:
        >>> labels = np.array([0] * 50 + [1] * 49 + [0])
        >>> probabilities = np.repeat([[0.999, 0.001], [0.001, 0.999]], 50, axis=0)
        >>> np.flatnonzero(compute_label_error_probabilities(probabilities, labels) > 0.5)
        array([99])
    """
    image_count, class_count = probabilities.shape
    chunk_size = max(256, _MAX_FIT_VALUE_COUNT // class_count)
    fit_rows = np.sort(np.random.default_rng(0).permutation(image_count)[:chunk_size])
    fit_logits = _to_logits(probabilities[fit_rows])

    def compute_likelihood_terms(label_probabilities: np.ndarray, log_odds: float) -> tuple[np.ndarray, np.ndarray]:
        noise_rate = special.expit(log_odds)
        return (1 - noise_rate) * label_probabilities, noise_rate * (1 - label_probabilities) / max(1, class_count - 1)

    def fit_noise_rate(log_temperature: float) -> optimize.OptimizeResult:
        label_probabilities = _compute_label_probabilities(fit_logits, labels[fit_rows], np.exp(log_temperature))
        return optimize.minimize_scalar(
            lambda log_odds: -np.log(np.add(*compute_likelihood_terms(label_probabilities, log_odds))).mean(),
            bounds=_NOISE_LOG_ODDS_BOUNDS,
            options={"xatol": 0.02},
        )

    def compute_loss(log_temperature: float) -> float:
        # A normal prior on ln T keeps T near 1 where the labels do not identify T and ε separately.
        return fit_noise_rate(log_temperature).fun + 2 * log_temperature**2 / len(fit_rows)

    log_temperature = optimize.minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, options={"xatol": 0.02}).x
    chunks = [slice(start, start + chunk_size) for start in range(0, image_count, chunk_size)]
    label_probabilities = np.concatenate(
        [
            _compute_label_probabilities(_to_logits(probabilities[chunk]), labels[chunk], np.exp(log_temperature))
            for chunk in chunks
        ]
    )
    clean_term, noise_term = compute_likelihood_terms(label_probabilities, fit_noise_rate(log_temperature).x)
    return noise_term / (clean_term + noise_term)
