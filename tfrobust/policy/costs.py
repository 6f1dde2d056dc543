"""Bias-corrected temperature scaling (Alexandari et al. 2020), and the prediction with the lowest expected cost.

Both work on the log probabilities that a head computes, so they apply to every head and to Monte Carlo samples.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from tfrobust.core.heads import log_softmax

# The standard deviation of the normal prior on ln T, which keeps T positive if no image is misclassified.
_LOG_TEMPERATURE_STD = 1.0
# The mode of the gamma prior, of shape 2, on the standard deviation of the biases. That prior keeps the estimate
# positive when there are only a few classes.
_BIAS_STD_MODE = 2.0
_LOG_VARIANCE_BOUNDS = (-12.0, 6.0)
_VARIANCE_UPDATE_COUNT = 2
# Limits the total weight of a class, relative to the size of the largest class, so that the other classes still count.
_MAX_WEIGHT_RATIO = 4
_MIN_LOG_PROBABILITY = -1e9
_PRIOR_SHIFT_SIGNIFICANCE = 0.01


class ClassCalibration(NamedTuple):
    """The `temperature` T and the `biases` b `[K]` that map a head's probabilities p to softmax(ln p / T + b)."""

    temperature: float
    biases: np.ndarray

    def apply(self, log_probabilities: Any, xp: Any) -> Any:
        """Returns the calibrated log probabilities `[N,K]` for a head's `log_probabilities` `[N,K]`.

        `xp` is `numpy`, or `exporting.graph_ops` to build a graph.
        """
        return log_softmax(log_probabilities / self.temperature + self.biases, xp)


def compute_expected_costs(probabilities: Any, cost_matrix: np.ndarray, xp: Any) -> Any:
    """Returns Σⱼ pⱼ·C[j,k] `[N,K]`, the expected cost of each prediction k (Elkan 2001).

    Args:
        probabilities: The calibrated probabilities p `[N,K]`.
        cost_matrix: C `[K,K]`, indexed by the true class and then the predicted class.
        xp: The array namespace.

    Examples:
        >>> compute_expected_costs(np.array([[0.25, 0.75]]), np.array([[0, 20], [1, 0]]), np).tolist()
        [[0.75, 5.0]]
    """
    return xp.matmul(probabilities, cost_matrix)


def predict_min_cost(
    calibration: ClassCalibration, log_probabilities: np.ndarray, cost_matrix: np.ndarray
) -> np.ndarray:
    """Returns the class `[N]` with the lowest expected cost, for a head's uncalibrated `log_probabilities` `[N,K]`."""
    return compute_expected_costs(np.exp(calibration.apply(log_probabilities, np)), cost_matrix, np).argmin(axis=1)


def compute_prior_shift(fit_class_sizes: np.ndarray, target_class_sizes: np.ndarray) -> np.ndarray:
    """Returns the offsets `[K]` that adapt biases fitted with `fit_class_sizes` `[K]` to `target_class_sizes` `[K]`.

    The offset of a class is the log ratio of its two frequencies (Saerens et al. 2002). The classes whose frequencies
    do not differ significantly, by Fisher's exact test with Bonferroni's correction, are pooled. So the offsets are 0
    for two samples of one population.

    Examples:
        >>> np.exp(compute_prior_shift(np.array([5000, 5000]), np.array([9000, 1000]))).round(2).tolist()
        [1.8, 0.2]
    """
    from scipy import stats

    fit_count = fit_class_sizes.sum()
    target_count = target_class_sizes.sum()
    null_distribution = stats.hypergeom(fit_count + target_count, fit_class_sizes + target_class_sizes, fit_count)
    p_values = 2 * np.minimum(null_distribution.sf(fit_class_sizes - 1), 1 - null_distribution.sf(fit_class_sizes))
    is_shifted = p_values < _PRIOR_SHIFT_SIGNIFICANCE / len(p_values)
    if not is_shifted.any():
        return np.zeros(len(p_values))

    def compute_log_frequencies(class_sizes: np.ndarray) -> np.ndarray:
        return np.log((np.where(is_shifted, class_sizes, class_sizes[~is_shifted].sum()) + 0.5) / class_sizes.sum())

    return compute_log_frequencies(target_class_sizes) - compute_log_frequencies(fit_class_sizes)


def fit_class_calibration(
    log_probabilities: np.ndarray, labels: np.ndarray, cost_matrix: np.ndarray | None = None
) -> ClassCalibration:
    """Fits a temperature and one bias for each class, by maximum a posteriori estimation.

    The biases undo a shift of the class priors, such as class weights cause. They have a normal prior whose variance
    is estimated from the marginal likelihood (empirical Bayes), so they stay near 0 unless the labels show a shift.
    That prevents overfitting with few images for each class.

    Args:
        log_probabilities: `[N,K]`, from `Head.compute_log_probabilities` on the unscaled logits of held-out images.
        labels: `[N]`. Their class frequencies are taken to be those of production.
        cost_matrix: If given, each image is weighted by the cost of misclassifying its class, and the biases are then
            corrected on the images near the rule's decision boundary. Neither changes the parameters that are
            estimated if the formula describes the model exactly. Otherwise they make it accurate at that boundary.

    Examples:
        >>> calibration = fit_class_calibration(np.log(np.full((1000, 2), 0.5)), (np.arange(1000) < 100).astype(int))
        >>> np.exp(calibration.apply(np.log([0.5, 0.5]), np)).round(2).tolist()
        [0.9, 0.1]
    """
    scores = np.maximum(np.asarray(log_probabilities, np.float64), _MIN_LOG_PROBABILITY)
    class_weights = np.ones(scores.shape[1]) if cost_matrix is None else _compute_class_weights(cost_matrix, labels)
    # Weighting a class multiplies its prior, which the offset accounts for.
    offsets = np.log(class_weights)
    initial_temperature = max(1.0, float(np.median(scores.std(axis=1))) / 5)
    calibration = _Likelihood(scores, labels, class_weights[labels], offsets).fit(initial_temperature)
    if cost_matrix is None:
        return calibration
    calibrated = calibration.apply(scores, np)
    weights = class_weights[labels] * _compute_boundary_weights(np.exp(calibrated), cost_matrix)
    correction = _Likelihood(calibrated, labels, weights, offsets, max_log_temperature=0.0).fit(1.0)
    return calibration._replace(biases=calibration.biases + correction.biases)


def _compute_class_weights(cost_matrix: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns weights `[K]` by misclassification cost, whose sum over `labels` is the effective sample size."""
    extra_costs = cost_matrix.max(axis=1) - cost_matrix.diagonal()
    class_sizes = np.bincount(labels, minlength=len(cost_matrix))
    max_weights = _MAX_WEIGHT_RATIO * class_sizes.max() / np.maximum(class_sizes, 1)
    weights = np.clip(extra_costs / extra_costs[extra_costs > 0].min(), 1, max_weights)
    return weights * (class_sizes @ weights) / (class_sizes @ np.square(weights))


def _compute_boundary_weights(probabilities: np.ndarray, cost_matrix: np.ndarray) -> np.ndarray:
    """Returns exp(−m²/2) `[N]`, where m is the log ratio of an image's two lowest expected avoidable costs."""
    expected_costs = compute_expected_costs(probabilities, cost_matrix - cost_matrix.min(axis=1, keepdims=True), np)
    log_costs = np.log(np.partition(expected_costs, 1, axis=1)[:, :2] + np.finfo(float).tiny)
    return np.exp(-np.square(log_costs[:, 1] - log_costs[:, 0]) / 2)


class _Likelihood(NamedTuple):
    """The weighted likelihood of `labels` `[N]` under softmax(`scores` / T + b + `offsets`), with |ln T| bounded."""

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    max_log_temperature: float = 30.0

    def fit(self, initial_temperature: float) -> ClassCalibration:
        """Alternates between the most probable T and b, and the most probable variance of b."""
        initial = ClassCalibration(initial_temperature, np.zeros(len(self.offsets)))
        calibration = self._maximize_posterior(_BIAS_STD_MODE**2, initial)
        for _ in range(_VARIANCE_UPDATE_COUNT):
            calibration = self._maximize_posterior(self._estimate_bias_variance(calibration), calibration)
        return calibration

    def _compute_log_probabilities(self, calibration: ClassCalibration) -> np.ndarray:
        return calibration._replace(biases=calibration.biases + self.offsets).apply(self.scores, np)

    def _compute_class_sizes(self) -> np.ndarray:
        return np.bincount(self.labels, self.weights, len(self.offsets))

    def _maximize_posterior(self, bias_variance: float, initial: ClassCalibration) -> ClassCalibration:
        """Minimizes the negative log-likelihood plus Σb²/(2·`bias_variance`) and the penalty on ln T."""
        rows = np.arange(len(self.labels))
        # The parameters are ln T and the biases, each in units of its approximate standard error.
        units = np.append(self.weights.sum() + 1, self._compute_class_sizes() + 1 / bias_variance) ** -0.5
        precisions = np.append(_LOG_TEMPERATURE_STD**-2, np.full(len(self.offsets), 1 / bias_variance)) * units**2

        def unpack_parameters(parameters: np.ndarray) -> ClassCalibration:
            return ClassCalibration(math.exp(parameters[0] * units[0]), parameters[1:] * units[1:])

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            calibration = unpack_parameters(parameters)
            log_probabilities = self._compute_log_probabilities(calibration)
            residuals = np.exp(log_probabilities)
            residuals[rows, self.labels] -= 1
            residuals *= self.weights[:, None]
            loss = precisions @ np.square(parameters) / 2 - self.weights @ log_probabilities[rows, self.labels]
            gradient = np.append(-np.vdot(residuals, self.scores) / calibration.temperature, residuals.sum(axis=0))
            return loss, gradient * units + precisions * parameters

        limits = np.append(self.max_log_temperature, np.full(len(self.offsets), np.inf)) / units
        result = optimize.minimize(
            compute_loss_and_gradient,
            np.append(math.log(initial.temperature), initial.biases) / units,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(-limits, limits),
            options={"gtol": 1e-3, "maxiter": 200},
        )
        return unpack_parameters(result.x)

    def _estimate_bias_variance(self, calibration: ClassCalibration) -> float:
        """Returns the most probable variance v of the biases, by Laplace's approximation at `calibration`.

        For the curvature h and the slope g of the log-likelihood in a bias b, h·b + g has the variance h·(1 + h·v).
        """
        probabilities = np.exp(self._compute_log_probabilities(calibration))
        curvatures = self.weights @ (probabilities * (1 - probabilities))
        slopes = self._compute_class_sizes() - self.weights @ probabilities
        squared_statistics = np.square(curvatures * calibration.biases + slopes)

        def compute_loss(log_variance: float) -> float:
            variance = math.exp(log_variance)
            evidence = squared_statistics * variance / (1 + curvatures * variance) - np.log1p(curvatures * variance)
            return 2 * math.sqrt(variance) / _BIAS_STD_MODE - log_variance - float(evidence.sum())

        return math.exp(optimize.minimize_scalar(compute_loss, bounds=_LOG_VARIANCE_BOUNDS, method="bounded").x)
