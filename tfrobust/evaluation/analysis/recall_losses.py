"""Finds and describes the classes on which a model's recall is significantly lower than another model's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tfrobust.core.errors import format_list
from tfrobust.evaluation.analysis.comparison import Comparison, has_results
from tfrobust.evaluation.analysis.text.formatting import format_percent

_ONE_SIDED_LEVEL = 0.025
_MAX_LISTED_COUNT = 3


class RecallLoss(NamedTuple):
    """The `recall` of a model on one class, and the significantly higher one of another model on the same images."""

    class_name: str
    recall: float
    reference_recall: float


def find_recall_losses(
    comparison: Comparison, name: str, reference: str, check_name: str, reference_count: int = 1
) -> list[RecallLoss]:
    """Returns the classes on which the model `name` has a lower recall than `reference`, largest loss first.

    Each class gets McNemar's exact test. The level is divided among the classes on which the two models differ, and
    among the `reference_count` models that `name` is compared with (Bonferroni).

    Args:
        comparison: All models of the run.
        name: The model that may have lost recall.
        reference: The model to compare it with.
        check_name: The check whose columns `label` and `predicted` hold the decisions.
        reference_count: The number of such comparisons that form one family of tests.
    """
    tables = comparison.get_paired_tables(name, reference, check_name)
    labels = tables[0]["label"]
    is_correct, is_reference_correct = (table["predicted"] == table["label"] for table in tables)
    sizes = np.bincount(labels)
    gains, losses, correct_counts = (
        np.bincount(labels[mask], minlength=len(sizes))
        for mask in (is_correct & ~is_reference_correct, is_reference_correct & ~is_correct, is_correct)
    )
    test_count = reference_count * np.count_nonzero(gains + losses)
    is_significant = (losses > gains) & (special.bdtr(gains, gains + losses, 0.5) * test_count <= _ONE_SIDED_LEVEL)
    recall_losses = [
        RecallLoss(
            comparison.classes.get_name(name, index),
            correct_counts[index] / sizes[index],
            (correct_counts[index] + losses[index] - gains[index]) / sizes[index],
        )
        for index in np.flatnonzero(is_significant).tolist()
    ]
    return sorted(recall_losses, key=lambda loss: loss.recall - loss.reference_recall)


def _describe_losses(name: str, reference: str, losses: Sequence[RecallLoss]) -> str:
    clauses = [
        f"{loss.class_name} ({format_percent(loss.recall)} against {format_percent(loss.reference_recall)})"
        for loss in losses
    ]
    noun = "class" if len(losses) == 1 else "classes"
    return (
        f"{name} has significantly lower recall than {reference} on {noun} {format_list(clauses, _MAX_LISTED_COUNT)}."
    )


def _describe_regressions(
    comparison: Comparison, names: Sequence[str], baseline: str, check_name: str, selected_name: str | None
) -> Iterator[str]:
    losses = {name: find_recall_losses(comparison, name, baseline, check_name) for name in names if name != baseline}
    regressed_names = sorted(filter(losses.__getitem__, losses), key=lambda name: name != selected_name)
    for name in regressed_names[:_MAX_LISTED_COUNT]:
        prefix = "Trade-off" if name == selected_name else "Regression"
        yield f"{prefix}: {_describe_losses(name, f'the baseline {baseline}', losses[name])}"
    if remaining_names := regressed_names[_MAX_LISTED_COUNT:]:
        yield f"The recall of a class is also significantly below the baseline's for {format_list(remaining_names, 4)}."


def _describe_trade_offs(
    comparison: Comparison, name: str, references: Sequence[str], check_name: str
) -> Iterator[str]:
    """Yields a sentence for each reference that adds a class, starting with the one that shows the largest loss."""
    losses = {
        reference: recall_losses
        for reference in references
        if (recall_losses := find_recall_losses(comparison, name, reference, check_name, len(references)))
    }
    stated_classes = set[str]()
    for reference in sorted(losses, key=lambda other: losses[other][0].recall - losses[other][0].reference_recall):
        if new_losses := [loss for loss in losses[reference] if loss.class_name not in stated_classes]:
            stated_classes.update(loss.class_name for loss in new_losses)
            yield f"Trade-off: {_describe_losses(name, reference, new_losses)}"


def describe_recall_losses(
    comparison: Comparison, selected_name: str | None, baseline: str | None, check_name: str
) -> list[str]:
    """Returns sentences on each trusted model's losses against `baseline`, and on `selected_name`'s against the others.

    The decisions are those of the check `check_name`.
    """
    measured_names = [
        name
        for name, model in comparison.models.items()
        if has_results(model) and check_name in model.results and model.results[check_name].table
    ]
    names = [name for name in comparison.valid_names if name in measured_names]
    sentences: list[str] = []
    if baseline is not None and baseline in measured_names:
        sentences += _describe_regressions(comparison, names, baseline, check_name, selected_name)
    if selected_name is not None and selected_name in names:
        references = [name for name in names if name not in (selected_name, baseline)]
        sentences += _describe_trade_offs(comparison, selected_name, references, check_name)
    return sentences
