"""The served check: an export's acceptance rate, selective risk and guarantees, under its own decision rule."""

import dataclasses

import numpy as np

from tfrobust.backends.served_model import ServedModel, open_export
from tfrobust.core.errors import CheckSkippedError
from tfrobust.core.results import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    CheckResult,
    Estimate,
    Metric,
    Table,
    concatenate_tables,
    estimate_metrics,
    take_rows,
)
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.guarantees import LabeledDecisions, check_guarantees
from tfrobust.metrics import one_vs_rest
from tfrobust.metrics.validity import get_class_name
from tfrobust.stats.estimators import PROPORTION


def _define_rate(label: str, direction: int, column: str) -> Metric:
    return Metric(label, direction, (column,), PROPORTION, is_headline=True, is_fraction=True)


_METRICS = {
    "accepted_share": _define_rate("acceptance rate", HIGHER_IS_BETTER, "accepted"),
    "accepted_error": _define_rate("selective risk", LOWER_IS_BETTER, "accepted_incorrect"),
    "unknown_accepted": _define_rate("OOD acceptance rate", LOWER_IS_BETTER, "ood_accepted"),
    "broken_guarantees": Metric("broken guarantees", LOWER_IS_BETTER),
}
_CLASS_METRICS = {"miss_rate": Metric("miss rate", LOWER_IS_BETTER, ("missed",), one_vs_rest.RECALL, is_fraction=True)}


def run(context: EvaluationContext) -> Table:
    """Returns the export's decision for each distinct test image and OOD image.

    Raises:
        CheckSkippedError: If the model is not an export on disk.
    """
    record = context.model.info.export
    if record is None or record.path is None:
        raise CheckSkippedError("the model is not an export on disk")
    served = open_export(record.path, context.settings.trust_model, context.model.info.batch_size)
    ood_tables = [_collect_decisions(served, dataset, is_ood=True) for dataset in context.data.ood_sets.values()]
    return concatenate_tables([_collect_decisions(served, context.test, is_ood=False), *ood_tables])


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes the rates in `table`, and tests the export's guarantees."""
    record = context.model.info.export
    assert record is not None
    estimates = estimate_metrics(_METRICS, table)
    notes = []
    if "accepted_error" not in estimates:
        notes.append("The export abstains on all of these images, so accepted_error is undefined.")
    rows = take_rows(table, ~np.isnan(table["accepted"]))
    class_names = [get_class_name(record.class_names, index) for index in range(context.model.info.class_count)]
    decisions = LabeledDecisions(rows["label"], rows["predicted"], rows["accepted"] == 1, class_names)
    if guarantees := check_guarantees(record, decisions):
        count = guarantees.broken_count
        estimates["broken_guarantees"] = Estimate(count, count, count)
        if count:
            sentences = guarantees.list_sentences("broken")
            notes.append(" ".join([*sentences, "Export again with data from this distribution."]))
    reasons, counts = np.unique(table["abstention_reason"][table["accepted"] == 0], return_counts=True)
    details = {
        "max_error": record.max_error,
        "refused": dict(zip(reasons.tolist(), counts.tolist(), strict=True)),
        "status": guarantees.status if guarantees else None,
        "miss_rates": list(map(dataclasses.asdict, guarantees.miss_rates)) if guarantees else [],
        "verdict": guarantees.list_sentences() if guarantees else [],
    }
    return CheckResult(table, estimates, {"served": details}, notes=tuple(notes))


def _collect_decisions(served: ServedModel, dataset: ImageDataset, *, is_ood: bool) -> Table:
    """Returns a row for each distinct image of `dataset`, with NaN in the columns of the metrics that exclude it."""
    dataset = dataset.take(dataset.find_unique()[0]).with_geometry(served.geometry)
    batches = (served.decide(images) for _, images in dataset.iterate_batches())
    outputs = concatenate_tables([{key: batch[key] for key in ("accept", "reason", "label")} for batch in batches])
    accepted = outputs["accept"].astype(float)
    excluded = np.full(len(dataset), np.nan)
    return {
        "id": ~dataset.ids if is_ood else dataset.ids,
        "label": np.full(len(dataset), -1) if is_ood else dataset.y_true,
        "predicted": outputs["label"],
        "abstention_reason": outputs["reason"],
        "accepted": excluded if is_ood else accepted,
        "accepted_incorrect": excluded if is_ood else np.where(accepted, outputs["label"] != dataset.y_true, np.nan),
        "missed": excluded if is_ood else accepted * (outputs["label"] != dataset.y_true),
        "ood_accepted": accepted if is_ood else excluded,
    }


CHECK = Check(
    name="served",
    version=2,
    metrics=_METRICS,
    class_metrics=_CLASS_METRICS,
    run=run,
    summarize=summarize,
    dependencies=("ood",),
    is_applicable=lambda info: info.export is not None,
)
