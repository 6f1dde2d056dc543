"""Out-of-distribution (OOD) scores, and metrics of how well they separate. Higher scores mean in-distribution."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import special

from tfrobust.core.heads import Head, log_softmax
from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals

MAX_REFERENCE_COUNT = 5000
_MAX_COMPONENT_COUNT = 128


def get_max_reference_count(width: int) -> int:
    """Returns the number of reference embeddings of size `width` to keep: 5,000, or as many as fit in 64 MiB.

    Examples:
        >>> get_max_reference_count(512), get_max_reference_count(25_088)
        (5000, 668)
    """
    return int(np.clip(2**24 // width, 64, MAX_REFERENCE_COUNT))


def compute_logit_scores(head: Head, logits: np.ndarray) -> dict[str, np.ndarray]:
    """Computes the OOD scores `[N]` that need only the `logits` z `[S,N,K]`, whose mean distribution is p.

    They are the maximum confidence (Hendrycks and Gimpel 2017), Σ p·ln p, the energy ln Σ exp z (Liu et al. 2020), the
    negated uncertainties of `head`, and for S > 1 the negated mutual information (Gal 2016).

    Examples:
        >>> from tfrobust.core.heads import HEADS
        >>> scores = compute_logit_scores(HEADS["softmax"], np.zeros((1, 1, 2)))
        >>> {name: round(score.item(), 3) for name, score in scores.items()}
        {'confidence': 0.5, 'entropy': -0.693, 'energy': 0.693}
    """
    z = np.asarray(logits, np.float64)
    entropy = special.entr(np.exp(head.compute_log_probabilities(z, np))).sum(axis=-1)
    scores = {
        "confidence": head.compute_mean_confidences(z, np).max(axis=-1),
        "entropy": -entropy,
        "energy": special.logsumexp(head.get_class_logits(z), axis=-1).mean(axis=0),
        **{name: -uncertainty_fn(z, np).mean(axis=0) for name, uncertainty_fn in head.uncertainties.items()},
    }
    if len(z) > 1:
        sample_entropies = special.entr(np.exp(log_softmax(head.log_weights(z, np), np))).sum(axis=-1)
        scores["mutual_information"] = sample_entropies.mean(axis=0) - entropy
    return scores


def normalize_rows(features: Any, xp: Any) -> Any:
    """Scales each row of `features` `[N,D]` to unit L2 norm. `xp` is `numpy` or `keras.ops`.

    Examples:
        >>> normalize_rows(np.array([[3.0, 4.0]]), np).tolist()
        [[0.6, 0.8]]
    """
    return features / xp.maximum(xp.sqrt(xp.sum(xp.square(features), axis=1, keepdims=True)), 1e-12)


@dataclasses.dataclass(frozen=True, eq=False)
class ClassGaussians:
    """Class-conditional Gaussians with a shared covariance (Lee et al. 2018), in the leading C principal components.

    The residual subspace has one isotropic variance, so no D×D matrix is stored.

    Attributes:
        center: The mean `[D]` of all features.
        components: The principal axes `[D,C]`.
        whitening: The inverse square root `[C,C]` of the shared covariance.
        whitened_means: The class means `[K,C]` after projection and whitening.
        residual_variance: The variance of each direction in the residual subspace.
    """

    center: np.ndarray
    components: np.ndarray
    whitening: np.ndarray
    whitened_means: np.ndarray
    residual_variance: float

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        """Fits `features` `[N,D]` with `labels` `[N]`, using Ledoit and Wolf's (2004) shrinkage covariance."""
        from sklearn.covariance import ledoit_wolf
        from sklearn.utils.extmath import randomized_svd

        image_count, width = features.shape
        center = features.mean(axis=0)
        centered = features - center
        component_count = min(_MAX_COMPONENT_COUNT, width, max(1, image_count // 4))
        components = randomized_svd(centered, component_count, n_iter=2, random_state=0)[2].T
        projected = (centered @ components).astype(np.float64)
        _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        means = np.zeros((len(class_sizes), component_count))
        np.add.at(means, class_indices, projected / class_sizes[class_indices, None])
        total_variance = float(np.einsum("ij,ij->", centered, centered, dtype=np.float64)) / image_count
        min_variance = 1e-4 * total_variance / width + 1e-12
        variances, axes = np.linalg.eigh(ledoit_wolf(projected - means[class_indices], assume_centered=True)[0])
        whitening = axes / np.sqrt(np.maximum(variances, min_variance))
        residual_variance = math.inf
        if residual_width := width - component_count:
            explained_variance = np.square(projected).sum() / image_count
            residual_variance = max((total_variance - explained_variance) / residual_width, min_variance)
        return cls(center, components, whitening, means @ whitening, residual_variance)

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Computes the squared Mahalanobis distance min (x−μ)ᵀ Σ⁻¹ (x−μ) of `features` `[N,D]` to the nearest class."""
        centered = features - self.center
        projected = (centered @ self.components).astype(np.float64)
        squared_residuals = np.square(centered).sum(axis=1, dtype=np.float64) - np.square(projected).sum(axis=1)
        whitened = projected @ self.whitening
        class_terms = np.square(self.whitened_means).sum(axis=1) - 2 * whitened @ self.whitened_means.T
        return np.square(whitened).sum(axis=1) + class_terms.min(axis=1) + squared_residuals / self.residual_variance


class EmbeddingIndex:
    """Reference embeddings of in-distribution images, for distance-based OOD scores.

    Args:
        features: The embeddings `[M,D]`.
        labels: Their classes `[M]`.

    Examples:
        >>> index = EmbeddingIndex(np.array([[1.0, 0], [2, 0], [0, 1], [0, 2]]), np.array([0, 0, 1, 1]))
        >>> index.compute_scores(np.array([[3.0, 4.0]]))["nearest_neighbour"].round(3).tolist()
        [-0.2]
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self._gaussians = ClassGaussians.fit(features, labels)
        self._unit_embeddings = normalize_rows(features, np)

    def compute_scores(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Computes the negated nearest cosine (Sun et al. 2022) and Mahalanobis distances of `features` `[N,D]`."""
        cosine_distances = 1 - (normalize_rows(features, np) @ self._unit_embeddings.T).max(axis=1)
        return {"nearest_neighbour": -cosine_distances, "mahalanobis": -self._gaussians.compute_distances(features)}


def _compute_placements(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns the fraction of `reference` that is below each of `scores`. Ties count as half."""
    reference = np.sort(reference)
    rank_sums = np.searchsorted(reference, scores, "left") + np.searchsorted(reference, scores, "right")
    return rank_sums / (2 * len(reference))


def compute_auroc_influences(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, np.ndarray]:
    """Computes the AUROC of `scores` `[N]` for `is_positive` `[N]`, and its influence values (DeLong et al. 1988).

    An image's influence is its placement value minus the AUROC, divided by the frequency of its class. If one of the
    two classes is absent, the AUROC is NaN.

    Examples:
        >>> compute_auroc_influences(np.array([3, 1, 2, 0]), np.array([True, True, False, False]))
        (0.75, array([ 0.5, -0.5, -0.5,  0.5]))
    """
    is_positive = is_positive.astype(bool)
    if is_positive.all() or not is_positive.any():
        return math.nan, np.zeros(len(scores))
    positive_placements = _compute_placements(scores[is_positive], scores[~is_positive])
    negative_placements = 1 - _compute_placements(scores[~is_positive], scores[is_positive])
    value = float(positive_placements.mean())
    influences = np.empty(len(scores))
    influences[is_positive] = (positive_placements - value) / is_positive.mean()
    influences[~is_positive] = (negative_placements - value) / (1 - is_positive.mean())
    return value, influences


def estimate_auroc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> Estimate:
    """Estimates P(positive > negative) + P(equal)/2, with a Wilson interval at DeLong's (1988) variance.

    Examples:
        >>> estimate_auroc(np.array([3, 1]), np.array([2, 0])).value
        0.75
    """
    scores = np.concatenate([positive_scores, negative_scores])
    value, influences = compute_auroc_influences(scores, np.arange(len(scores)) < len(positive_scores))
    variance = float(influences.var()) / len(scores)
    minority_count = min(len(positive_scores), len(negative_scores))
    is_variance_reliable = variance > 1e-24 and minority_count >= intervals.MIN_COUNT_FOR_VARIANCE
    effective_size = value * (1 - value) / variance if is_variance_reliable else minority_count
    low, high = intervals.compute_wilson_interval(value, effective_size)
    # A sample can miss the few images with extreme placement values, so the lower bound allows for one of them.
    return Estimate(value, max(0.0, value - math.hypot(value - low, 1 / minority_count)), high)


def compute_fpr95(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Computes the fraction of `negative_scores` that reach the 5th percentile of `positive_scores`.

    This is the false positive rate at a true positive rate of 95%, where positive is in-distribution (Liang et al.
    2018).

    Examples:
        >>> compute_fpr95(np.arange(1, 21), np.array([0, 0, 0, 5]))
        0.25
    """
    rank = len(positive_scores) // 20
    return float(np.mean(negative_scores >= np.partition(positive_scores, rank)[rank]))


def estimate_fpr95(positive_scores: np.ndarray, negative_scores: np.ndarray) -> Estimate:
    """Computes `compute_fpr95`, with Wilson's interval and the threshold's added in quadrature (Newcombe 1998).

    Examples:
        >>> estimate_fpr95(np.arange(1, 21), np.array([0, 0, 0, 5])).value
        0.25
    """
    value = compute_fpr95(positive_scores, negative_scores)
    count = len(positive_scores)
    rank_half_width = intervals.Z_95 * math.sqrt(count * 0.05 * 0.95)
    ranks = np.clip([math.ceil(count / 20 + rank_half_width), math.floor(count / 20 - rank_half_width)], 0, count - 1)
    threshold_errors = [np.mean(negative_scores >= threshold) - value for threshold in np.sort(positive_scores)[ranks]]
    sampling_errors = np.array(intervals.compute_wilson_interval(value, len(negative_scores))) - value
    lower_error, upper_error = np.hypot(threshold_errors, sampling_errors)
    return Estimate(value, max(0.0, value - lower_error), min(1.0, value + upper_error))


def _adapt_to_columns[Result](
    function: Callable[[np.ndarray, np.ndarray], Result], default: Result
) -> Callable[[np.ndarray, np.ndarray], Result]:
    """Makes `function(positive_scores, negative_scores)` take columns. It returns `default` if a class is absent."""

    def apply(scores: np.ndarray, is_positive: np.ndarray) -> Result:
        is_positive = is_positive.astype(bool)
        return function(scores[is_positive], scores[~is_positive]) if 0 < is_positive.sum() < len(scores) else default

    return apply


# The columns of both are the scores, and whether each image is positive.
AUROC = Estimator(interval_fn=_adapt_to_columns(estimate_auroc, None), influence_fn=compute_auroc_influences)
FPR95 = Estimator(
    interval_fn=_adapt_to_columns(estimate_fpr95, None),
    bootstrap_fn=_adapt_to_columns(compute_fpr95, 0.5),
    min_influence=1,
)
