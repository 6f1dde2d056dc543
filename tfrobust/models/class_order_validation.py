"""Validates a model's class order against its predictions."""

import shlex
from collections.abc import Sequence

import numpy as np
from scipy import optimize, sparse

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.dataset import ImageDataset
from tfrobust.metrics.chance import compute_binomial_p_value, compute_kappa
from tfrobust.models.class_mapping import ClassMapping

_MAX_REASSIGNED_CLASS_COUNT = 4000
_MAX_INLINE_NAME_COUNT = 60
_MAX_LISTED_CHANGE_COUNT = 6
_MIN_KAPPA = 0.4
_PERMUTATION_SIGNIFICANCE_LEVEL = 0.005  # Bonferroni-corrected for the number of classes.
_SELECTION_SIGNIFICANCE_LEVEL = 0.02


class InputMismatchError(InputError):
    """The predictions show that a model's preprocessing or class order differs from the specified or assumed one."""


def compute_sign_test_p_value(win_count: int, loss_count: int) -> float:
    """Returns the one-sided p-value of at least `win_count` wins, if wins and losses are equally likely.

    >>> round(compute_sign_test_p_value(4, 0), 4)
    0.0625
    """
    return compute_binomial_p_value(win_count, win_count + loss_count, 0.5)


def count_discordant_pairs(is_correct: np.ndarray, is_other_correct: np.ndarray) -> tuple[int, int]:
    """Returns the numbers of images on which only `is_correct` is true, and only `is_other_correct` is true."""
    return int((is_correct & ~is_other_correct).sum()), int((is_other_correct & ~is_correct).sum())


def _solve_assignment(confusion_matrix: sparse.csr_array) -> np.ndarray:
    """Returns an output index for each class that maximizes the sum of recalls.

    Only classes whose most frequent prediction is incorrect are reassigned.
    """
    class_sizes = confusion_matrix.sum(axis=1)
    assignment = np.arange(confusion_matrix.shape[0])
    classes = np.flatnonzero(confusion_matrix.max(axis=1).toarray().ravel() > confusion_matrix.diagonal())
    classes = classes[np.argsort(-class_sizes[classes], kind="stable")[:_MAX_REASSIGNED_CLASS_COUNT]]
    if len(classes):
        top_predictions = confusion_matrix[classes].argmax(axis=1)
        outputs = np.union1d(classes, top_predictions[class_sizes[top_predictions] == 0])
        recalls = confusion_matrix[classes][:, outputs].toarray() / class_sizes[classes, None]
        tie_breaker = 1e-9 * (classes[:, None] == outputs)
        rows, columns = optimize.linear_sum_assignment(recalls + tie_breaker, maximize=True)
        assignment[classes[rows]] = outputs[columns]
    return assignment


def find_better_class_order(
    y_true: np.ndarray, y_pred: np.ndarray, class_count: int, *, is_assumed: bool
) -> np.ndarray | None:
    """Returns an output index for each class if that order is significantly and substantially better, or else None.

    Classes that would exchange outputs are tested as a group. On their images the new order must have at least twice
    the accuracy and at least 40% (70% for a single class), and must pass a sign test that discounts one image for each
    reassigned class. The model must also reach κ ≥ 0.4 in the new order, so that an untrained model is reported as
    being at chance instead.

    Args:
        y_true: Labels `[N]`, as output indices in the current order.
        y_pred: Predictions `[N]`.
        class_count: The number of the model's classes.
        is_assumed: Whether no class name confirms the current order. If one does, a single class that is misclassified
            as a class without test images counts as a model error, unless it costs 20 points of accuracy.
    """
    shape = (class_count, class_count)
    confusion_matrix = sparse.csr_array((np.ones(len(y_true), int), (y_true, y_pred)), shape)
    class_sizes = confusion_matrix.sum(axis=1)
    assignment = _solve_assignment(confusion_matrix)
    identity = np.arange(class_count)
    reassigned_classes = identity[assignment != identity]
    edges = (reassigned_classes, assignment[reassigned_classes])
    graph = sparse.csr_array((np.ones(len(reassigned_classes)), edges), shape)
    component_ids = sparse.csgraph.connected_components(graph, directed=False)[1][reassigned_classes]
    new_order = identity.copy()
    for component_id in np.unique(component_ids):
        classes = reassigned_classes[component_ids == component_id]
        old_correct_count = int(confusion_matrix[classes, classes].sum())
        new_correct_count = int(confusion_matrix[classes, assignment[classes]].sum())
        is_single_class = len(classes) == 1
        if is_single_class and not is_assumed and new_correct_count - old_correct_count < 0.2 * len(y_true):
            continue
        min_correct_count = max(2 * old_correct_count, (0.7 if is_single_class else 0.4) * class_sizes[classes].sum())
        p_value = compute_sign_test_p_value(new_correct_count - len(classes), old_correct_count)
        if new_correct_count >= min_correct_count and class_count * p_value < _PERMUTATION_SIGNIFICANCE_LEVEL:
            new_order[classes] = assignment[classes]
    is_changed = (new_order != identity).any()
    return new_order if is_changed and compute_kappa(new_order[y_true], y_pred) >= _MIN_KAPPA else None


def _format_classes_flag(names: Sequence[str]) -> str:
    if len(names) > _MAX_INLINE_NAME_COUNT or any("," in name for name in names):
        return "--classes=FILE, where the file lists the model's class names in output order"
    return f"--classes={shlex.quote(','.join(names))}"


def require_class_order(mapping: ClassMapping, class_count: int, y_true: np.ndarray, y_pred: np.ndarray) -> None:
    """Raises `InputMismatchError`, with the evidence and the flag, if `find_better_class_order` rejects `mapping`."""
    is_assumed = mapping.is_assumed and bool(mapping.numeric_names)
    new_order = find_better_class_order(y_true, y_pred, class_count, is_assumed=is_assumed)
    if new_order is None:
        return
    names = np.array(mapping.numeric_names or mapping.names or list(map(str, range(class_count))), object)
    old_indices = np.flatnonzero(new_order != np.arange(class_count))
    new_indices = new_order[old_indices]
    reordered_names = names.copy()
    reordered_names[new_indices] = names[old_indices]
    reordered_names[np.setdiff1d(old_indices, new_indices)] = names[np.setdiff1d(new_indices, old_indices)]
    changes = [f"{names[index]} is output {new_order[index]}, not {index}" for index in old_indices]
    if len(changes) > _MAX_LISTED_CHANGE_COUNT:
        changes[_MAX_LISTED_CHANGE_COUNT:] = [f"and {len(changes) - _MAX_LISTED_CHANGE_COUNT} more"]
    raise InputMismatchError(
        f"The model's classes appear to be in another order: {'; '.join(changes)}. On {len(y_true):,} images its "
        f"accuracy is {np.mean(y_true == y_pred):.3f} with its classes {mapping.origin}, and "
        f"{np.mean(new_order[y_true] == y_pred):.3f} in the other order.\n"
        f"If that is its order, pass {_format_classes_flag(list(reordered_names))}\n"
        "To keep the current order, pass --trust_inputs."
    )


def select_class_mapping(
    mappings: Sequence[ClassMapping], dataset: ImageDataset, class_count: int, y_pred: np.ndarray, *, trust_inputs: bool
) -> ClassMapping:
    """Returns the one of `mappings` under which `y_pred` is most accurate on `dataset`.

    Raises:
        InputMismatchError: Its advantage is not statistically significant, and `trust_inputs` is false.
    """
    correct_masks = [mapping.map_labels(dataset, class_count)[dataset.y_true] == y_pred for mapping in mappings]
    best_index = int(np.argmax([mask.sum() for mask in correct_masks]))
    p_values = (
        compute_sign_test_p_value(*count_discordant_pairs(correct_masks[best_index], mask))
        for index, mask in enumerate(correct_masks)
        if index != best_index
    )
    if trust_inputs or all(p_value < _SELECTION_SIGNIFICANCE_LEVEL for p_value in p_values):
        return mappings[best_index]
    rows = [
        f"  {mask.mean():.3f}  {_format_classes_flag(mapping.numeric_names or list(map(str, range(class_count))))}"
        for mapping, mask in zip(mappings, correct_masks, strict=True)
    ]
    raise InputMismatchError(
        f"The class names of {dataset.name} are integers ({format_list(mappings[0].numeric_names, 12)}), which data "
        f"loaders sort in different ways, and the model's accuracy on {len(y_pred):,} images does not identify its "
        "order:\n" + "\n".join(rows) + "\nPass the flag for the order that it was trained with."
    )
