"""The validity issues that a model's predictions reveal: chance-level results, and classes with near-zero recall."""

from collections.abc import Sequence

import numpy as np

from tfrobust.core.errors import format_list
from tfrobust.core.results import ValidityIssue
from tfrobust.metrics.chance import compute_macro_roc_auc, is_at_chance, is_roc_auc_at_chance
from tfrobust.metrics.classification import count_by_class

MAX_WEAK_CLASS_RECALL = 0.05
MIN_WEAK_CLASS_SIZE = 10


def get_class_name(class_names: Sequence[str], index: int) -> str:
    """Returns the name at `index` in `class_names`, or `index` as text if there is none.

    Examples:
        >>> get_class_name(["cat"], 0), get_class_name([], 3)
        ('cat', '3')
    """
    return class_names[index] if index < len(class_names) else str(index)


def find_validity_issues(
    y_true: np.ndarray,
    y_pred: np.ndarray,
    class_count: int,
    class_names: Sequence[str] = (),
    allow_weak_classes: bool = False,
) -> tuple[ValidityIssue, ...]:
    """Returns an issue if the model `is_at_chance`, or else has a weak class: at most 5% recall on 10 or more images.

    Args:
        y_true: The labels `[N]` of distinct images.
        y_pred: The predicted classes `[N]`.
        class_count: The number of classes of the model.
        class_names: The names to use in the issue's reason.
        allow_weak_classes: Whether to ignore weak classes.

    Examples:
        >>> y_true = np.repeat([0, 1, 2], 10)
        >>> [issue.kind for issue in find_validity_issues(y_true, y_true.clip(0, 1), 3)]
        ['weak_class']
    """
    correct_counts, class_sizes = count_by_class(y_true, y_true == y_pred, class_count)
    is_weak = (class_sizes >= MIN_WEAK_CLASS_SIZE) & (correct_counts <= MAX_WEAK_CLASS_RECALL * class_sizes)
    weak_classes = [
        f"{get_class_name(class_names, index)} ({correct_counts[index]:,} of {class_sizes[index]:,})"
        for index in np.flatnonzero(is_weak).tolist()
    ]
    noun = "class" if len(weak_classes) == 1 else "classes"
    weak_reason = f"its recall is at most {MAX_WEAK_CLASS_RECALL:.0%} for {noun} {format_list(weak_classes, 5)}"
    if is_at_chance(y_true, y_pred, class_count):
        accuracy = f"{correct_counts.sum() / len(y_true):.1%} ({correct_counts.sum():,} of {len(y_true):,})"
        reason = f"its accuracy of {accuracy} is at chance, or not clearly above it"
        return (ValidityIssue("at_chance", f"{reason}, and {weak_reason}" if len(weak_classes) == 1 else reason),)
    return (ValidityIssue("weak_class", weak_reason),) if weak_classes and not allow_weak_classes else ()


def find_roc_auc_validity_issues(y_true: np.ndarray, log_probabilities: np.ndarray) -> tuple[ValidityIssue, ...]:
    """Returns an issue if the model `is_roc_auc_at_chance`. Use it where a fitted decision rule replaces the argmax.

    A model may rank a rare class well and never give it the highest probability, so no class counts as weak. If
    `y_true` has a single class, ROC AUC is undefined and the argmax is tested.

    Args:
        y_true: The labels `[N]` of distinct images.
        log_probabilities: The logarithms of the class probabilities `[N,K]`.

    Examples:
        >>> y_true = (np.arange(200) < 20).astype(int)
        >>> find_roc_auc_validity_issues(y_true, np.log([[0.99, 0.01], [0.8, 0.2]])[y_true])
        ()
    """
    _, class_sizes = np.unique(y_true, return_counts=True)
    if len(class_sizes) == 1:
        y_pred = log_probabilities.argmax(axis=1)
        return find_validity_issues(y_true, y_pred, log_probabilities.shape[1], allow_weak_classes=True)
    roc_auc = compute_macro_roc_auc(y_true, log_probabilities)
    reason = f"its ROC AUC of {roc_auc:.3f} on {len(y_true):,} images is at chance, or not clearly above it"
    return (ValidityIssue("at_chance", reason),) if is_roc_auc_at_chance(roc_auc, class_sizes) else ()
