"""Metrics of the predicted classes: the confusion matrix, top-k accuracy, the lowest recall and macro F1."""

import math

import numpy as np
from scipy import special

from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals


def compute_sparse_confusion_matrix(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Returns a row (true class, predicted class, count) for each pair that occurs in `y_true` and `y_pred` `[N]`.

    Examples:
        >>> compute_sparse_confusion_matrix(np.array([0, 0, 1]), np.array([1, 1, 1])).tolist()
        [[0, 1, 2], [1, 1, 1]]
    """
    class_count = int(max(y_true.max(), y_pred.max())) + 1
    cells, counts = np.unique(y_true.astype(np.int64) * class_count + y_pred, return_counts=True)
    return np.column_stack([cells // class_count, cells % class_count, counts])


def count_by_class(y_true: np.ndarray, is_correct: np.ndarray, class_count: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Counts the correct predictions `[K]` and the images `[K]` of each class of `y_true`, for K ≥ `class_count`.

    Examples:
        >>> count_by_class(np.array([0, 0, 2]), np.array([True, False, True]))
        (array([1, 0, 1]), array([2, 0, 1]))
    """
    class_sizes = np.bincount(y_true, minlength=class_count)
    return np.bincount(y_true[is_correct], minlength=len(class_sizes)), class_sizes


def _count_by_present_class(y_true: np.ndarray, is_correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    correct_counts, class_sizes = count_by_class(y_true, is_correct)
    return correct_counts[class_sizes > 0], class_sizes[class_sizes > 0]


def is_in_top_k(scores: np.ndarray, y_true: np.ndarray, k: int) -> np.ndarray:
    """Returns whether each label of `y_true` `[N]` has one of the `k` highest `scores` `[N,K]`.

    Ties go to the lower class index.

    Examples:
        >>> is_in_top_k(np.array([[3, 2, 1], [0, 0, 0]]), np.array([1, 2]), 2).tolist()
        [True, False]
    """
    label_scores = scores[np.arange(len(y_true)), y_true][:, None]
    outranks_label = (scores > label_scores) | (
        (scores == label_scores) & (np.arange(scores.shape[1]) < y_true[:, None])
    )
    return outranks_label.sum(axis=1) < k


def compute_class_log_odds(log_probabilities: np.ndarray, class_index: int) -> np.ndarray:
    """Computes ln(p / (1 − p)) `[N]` for the column `class_index` of `log_probabilities` `[N,K]`.

    Where p exceeds ½, 1 − p is the sum of the other columns, so images keep their order even if p rounds to 1.

    Examples:
        >>> compute_class_log_odds(np.array([[0.0, -50], [0, -60], [-70, 0]]), 0).tolist()
        [50.0, 60.0, -70.0]
    """
    log_p = log_probabilities[:, class_index].astype(np.float64)
    is_likely = log_p > math.log(0.5)
    log_complements = np.log1p(-np.exp(np.minimum(log_p, math.log(0.5))))
    other_columns = np.delete(log_probabilities[is_likely], class_index, axis=1).astype(np.float64)
    log_complements[is_likely] = np.logaddexp.reduce(other_columns, axis=1)
    return log_p - log_complements


def compute_lowest_recall(y_true: np.ndarray, is_correct: np.ndarray) -> float:
    """Computes the lowest recall of any class that occurs in `y_true` `[N]`.

    Examples:
        >>> compute_lowest_recall(np.array([0, 0, 2]), np.array([True, False, True]))
        0.5
    """
    correct_counts, class_sizes = _count_by_present_class(y_true, is_correct)
    return float((correct_counts / class_sizes).min())


def compute_lowest_recall_bias(y_true: np.ndarray, is_correct: np.ndarray) -> float:
    """Computes a bound on the negative bias of `compute_lowest_recall`.

    The bound is E min(g_c + s_c·ξ_c) for standard normal ξ, where s_c is the standard error of class c and
    g_c = max(0, recall_c − lowest recall − 2·s_c).

    Examples:
        >>> round(compute_lowest_recall_bias(np.arange(1000) // 100, np.arange(1000) % 2 == 0), 2)
        -0.08
    """
    correct_counts, class_sizes = _count_by_present_class(y_true, is_correct)
    recalls = correct_counts / class_sizes
    error_counts = class_sizes - correct_counts
    standard_errors = np.sqrt((correct_counts + 0.5) * (error_counts + 0.5) / class_sizes) / (class_sizes + 1)
    gaps = np.maximum(recalls - recalls.min() - 2 * standard_errors, 0)
    samples = gaps + standard_errors * np.random.default_rng(0).standard_normal((200, len(class_sizes)))
    return float(np.clip(samples.min(axis=1).mean(), -1, 0))


def estimate_lowest_recall(y_true: np.ndarray, is_correct: np.ndarray) -> Estimate:
    """Computes `compute_lowest_recall`, with an interval from each class's exact one (Clopper and Pearson 1934).

    The minimum of K noisy recalls is biased downward, so the upper bounds use the level 2.5%/K (Bonferroni).

    Examples:
        >>> np.round(estimate_lowest_recall(np.zeros(10, int), np.zeros(10, bool)), 3).tolist()
        [0.0, 0.0, 0.308]
    """
    correct_counts, class_sizes = _count_by_present_class(y_true, is_correct)
    error_counts = class_sizes - correct_counts
    upper_level = 1 - 0.025 / len(class_sizes)
    lows = np.where(correct_counts, special.betaincinv(np.maximum(correct_counts, 1), error_counts + 1, 0.025), 0)
    highs = np.where(error_counts, special.betaincinv(correct_counts + 1, np.maximum(error_counts, 1), upper_level), 1)
    return Estimate(compute_lowest_recall(y_true, is_correct), float(lows.min()), float(highs.min()))


def _count_f1_terms(y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns TP `[K]` and the F1 denominator 2·TP + FP + FN `[K]`."""
    true_positives, class_sizes = count_by_class(y_true, y_true == y_pred, int(y_pred.max()) + 1)
    return true_positives, class_sizes + np.bincount(y_pred, minlength=len(class_sizes))


def _count_jaccard_terms(y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns TP and the union size TP + FP + FN of each class that occurs in `y_true` or `y_pred`."""
    true_positives, denominators = _count_f1_terms(y_true, y_pred)
    return true_positives[denominators > 0], (denominators - true_positives)[denominators > 0]


def compute_macro_f1_influences(y_true: np.ndarray, y_pred: np.ndarray) -> tuple[float, np.ndarray]:
    """Computes the macro F1 of `y_true` and `y_pred` `[N]`, and its influence values `[N]` by the delta method.

    Examples:
        >>> compute_macro_f1_influences(np.array([0, 1]), np.array([0, 1]))
        (1.0, array([0., 0.]))
    """
    true_positives, denominators = _count_f1_terms(y_true, y_pred)
    is_present = denominators > 0
    denominators = np.maximum(denominators, 1)
    f1_scores = 2 * true_positives / denominators
    slopes = f1_scores / denominators
    derivatives = 2 * (y_true == y_pred) / denominators[y_true] - slopes[y_true] - slopes[y_pred]
    return float(f1_scores[is_present].mean()), derivatives * len(y_true) / is_present.sum()


def compute_macro_f1_bias(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Computes a bound on the negative small-sample bias of the macro F1 of `y_true` and `y_pred` `[N]`.

    A class's F1 is 2J/(1+J), where J = TP/m and m = TP + FP + FN. That is concave, with the bias −2J(1−J)/(m(1+J)³).
    The bound is 1.5 times its mean over the classes, with J smoothed to (TP + ½)/(m + 1).

    Examples:
        >>> round(compute_macro_f1_bias(np.array([0, 1]), np.array([0, 1])), 3)
        -0.105
    """
    true_positives, union_sizes = _count_jaccard_terms(y_true, y_pred)
    jaccard = (true_positives + 0.5) / (union_sizes + 1)
    return float(-3 * np.mean(jaccard * (1 - jaccard) / (union_sizes * (1 + jaccard) ** 3)))


def estimate_macro_f1(y_true: np.ndarray, y_pred: np.ndarray) -> Estimate:
    """Estimates the mean of 2·TP/(2·TP + FP + FN) over the classes in `y_true` or `y_pred` `[N]`, as scikit-learn does.

    The interval is by the delta method (Takahashi et al. 2022), and never narrower than Wilson's. It is widened for
    small classes, whose sample variance may be 0, and extended upward by `compute_macro_f1_bias`.

    Examples:
        >>> round(estimate_macro_f1(np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1])).value, 4)
        0.7333
    """
    value, influences = compute_macro_f1_influences(y_true, y_pred)
    _, union_sizes = _count_jaccard_terms(y_true, y_pred)
    small_class_variance = np.sum(1.5 / (union_sizes + 1.0) ** 2) / len(union_sizes) ** 2
    half_width = intervals.Z_95 * math.sqrt(influences.var() / len(y_true) + small_class_variance)
    wilson_low, wilson_high = intervals.compute_wilson_interval(value, len(y_true))
    high = value + half_width - compute_macro_f1_bias(y_true, y_pred)
    return Estimate(value, max(0.0, min(value - half_width, wilson_low)), min(1.0, max(high, wilson_high)))


LOWEST_RECALL = Estimator(
    interval_fn=estimate_lowest_recall,
    bootstrap_fn=compute_lowest_recall,
    bias_fn=compute_lowest_recall_bias,
    min_influence=1,
)
MACRO_F1 = Estimator(
    interval_fn=estimate_macro_f1,
    influence_fn=compute_macro_f1_influences,
    bias_fn=compute_macro_f1_bias,
    min_influence=1,
)
