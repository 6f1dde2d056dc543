"""Formats each class's recall on the validation set of a finished training run, with warnings about failed classes."""

import numpy as np
from scipy import special

from tfrobust.core.errors import format_list
from tfrobust.core.keywords import format_for_caller
from tfrobust.stats.paired_comparison import compute_mcnemar_score
from tfrobust.training.plan import TrainingPlan

_MAX_CLASS_COUNT_FOR_FULL_TABLE = 12
_WORST_CLASS_COUNT = 5
_SIGNIFICANCE_LEVEL = 0.05


def find_degraded_classes(results_before: dict[int, np.ndarray], results_after: dict[int, np.ndarray]) -> list[int]:
    """Returns the classes whose recall is significantly lower after training, the largest drop first.

    The test is McNemar's exact test, one-sided, with a Bonferroni correction for the classes in `results_before`.

    Args:
        results_before: By class index, whether the base model classifies each image of that class correctly.
        results_after: The same for the trained model.
    """
    critical_score = -special.ndtri(_SIGNIFICANCE_LEVEL / max(1, len(results_before)))
    drops = {
        index: before.mean() - results_after[index].mean()
        for index, before in results_before.items()
        if before.sum() > results_after[index].sum()
        and compute_mcnemar_score(before, results_after[index]) >= critical_score
    }
    return sorted(drops, key=lambda index: -drops[index])


def _group_by_class(y_true: np.ndarray, is_correct: np.ndarray) -> dict[int, np.ndarray]:
    return {index: is_correct[y_true == index] for index in np.unique(y_true).tolist()}


def _format_recall(is_correct: np.ndarray) -> str:
    return f"{is_correct.mean():.3f} ({is_correct.sum():,} of {len(is_correct):,})"


def _format_table(names: list[str], before: dict[int, np.ndarray], after: dict[int, np.ndarray]) -> list[str]:
    """Returns a heading and a row for each class in `after`, or for those with the lowest recall if there are many."""
    indices = list(after)
    heading = "Held-out recall"
    if len(indices) > _MAX_CLASS_COUNT_FOR_FULL_TABLE:
        heading += f" of the worst {_WORST_CLASS_COUNT} of {len(indices):,} classes"
        indices = sorted(indices, key=lambda index: (after[index].mean(), -len(after[index])))[:_WORST_CLASS_COUNT]
    prefixes = {index: f"  {names[index]}  " for index in indices}
    name_width = max(map(len, prefixes.values()))
    if before:
        heading += ", before -> after training"
        cells = {index: _format_recall(before[index]) if index in before else "new class" for index in indices}
        cell_width = max(map(len, cells.values()))
        prefixes = {index: f"{prefixes[index]:{name_width}}{cells[index]:{cell_width}} -> " for index in indices}
    return [f"{heading}:", *(f"{prefixes[index]:{name_width}}{_format_recall(after[index])}" for index in indices)]


def _format_class_list(names: list[str], indices: np.ndarray) -> str:
    noun = "class" if len(indices) == 1 else "classes"
    return f"{noun} {format_list((names[index] for index in indices), _WORST_CLASS_COUNT)}"


def _format_never_predicted_warning(plan: TrainingPlan, names: list[str], indices: np.ndarray) -> str:
    """Warns that the classes at `indices` are never predicted. It suggests balanced weights only if one is rare."""
    class_sizes = np.bincount(plan.training.y_true, minlength=plan.class_count)
    if plan.config.class_weight is None and 2 * class_sizes[indices].min() <= class_sizes.max():
        hint = "Retrain with --class_weight=balanced."
    else:
        hint = "Retrain with more --epochs, or with a higher --class_weight."
    return (
        f"Warning: {_format_class_list(names, indices)} {'is' if len(indices) == 1 else 'are'} never predicted on the "
        f"{len(plan.validation):,} held-out images, after training on {class_sizes[indices].sum():,} such images "
        f"among {len(plan.training):,}. {format_for_caller(hint)}"
    )


def format_recalls(plan: TrainingPlan, y_pred: np.ndarray, base_y_pred: np.ndarray | None) -> str:
    """Formats the recall of each class on `plan.validation`, and warns of never predicted and degraded classes.

    Args:
        plan: The plan of the run.
        y_pred: The trained model's predictions `[N]`.
        base_y_pred: The base model's predictions `[N]` as its own output indices, or None if there are none.
    """
    y_true = plan.validation.y_true
    names = [*plan.training.class_names, *map(str, range(len(plan.training.class_names), plan.class_count))]
    after = _group_by_class(y_true, y_pred == y_true)
    before = {}
    if plan.base_model and base_y_pred is not None:
        output_indices = plan.base_model.output_indices
        base_results = _group_by_class(y_true, base_y_pred == output_indices[y_true])
        before = {index: results for index, results in base_results.items() if output_indices[index] >= 0}
    lines = _format_table(names, before, after)
    if len(missing_classes := np.setdiff1d(np.arange(plan.class_count), y_true)):
        lines.append(f"No image of {_format_class_list(names, missing_classes)} is held out, so the recall is unknown.")
    if len(never_predicted_classes := np.setdiff1d(y_true, y_pred)):
        lines.append(_format_never_predicted_warning(plan, names, never_predicted_classes))
    if degraded_classes := find_degraded_classes(before, after):
        changes = (
            f"{names[index]} from {_format_recall(before[index])} to {_format_recall(after[index])}"
            for index in degraded_classes
        )
        hint = format_for_caller("Retrain with a higher --class_weight, or with a lower --learning_rate.")
        lines.append(
            "Warning: recall is significantly worse than the base model's: "
            f"{format_list(changes, _WORST_CLASS_COUNT)}. {hint}"
        )
    return "\n".join(lines)
