"""The OOD check: how well scores separate out-of-distribution images from the test images."""

import numpy as np

from tfrobust.core.errors import CheckSkippedError
from tfrobust.core.outputs import Outputs
from tfrobust.core.results import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    CheckResult,
    Metric,
    Table,
    concatenate_tables,
    estimate_metrics,
    round_points,
    take_rows,
)
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.thumbnails import to_thumbnail
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.metrics import ood

# The metrics use the first of these scores that a model has. The order is fixed, so it is not tuned on the OOD sets.
_SCORE_PRIORITY = ("nearest_neighbour", "evidential_uncertainty", "abstention", "mutual_information", "confidence")
_DISTANCE_SCORES = ("nearest_neighbour", "mahalanobis")
_GALLERY_SIZE = 8
_MAX_GALLERY_CLASS_COUNT = 10
_CHUNK_SIZE = 2048
_TEST_SET_INDEX = -1
_METRIC_COLUMNS = ("known_score", "is_in_distribution")
_METRICS = {
    "ood_auroc": Metric("OOD AUROC", HIGHER_IS_BETTER, _METRIC_COLUMNS, ood.AUROC, is_headline=True),
    "ood_fpr95": Metric("OOD false positive rate", LOWER_IS_BETTER, _METRIC_COLUMNS, ood.FPR95, is_fraction=True),
}


def run(context: EvaluationContext) -> Table:
    """Returns every OOD score of the OOD images, and of the test images that are not reference embeddings.

    Raises:
        CheckSkippedError: If there are no OOD images, or no such test images.
    """
    if not context.data.ood_sets:
        raise CheckSkippedError("no --ood given")
    reference_ids = context.reference.ids if context.reference else np.empty(0, np.uint64)
    test_indices = np.flatnonzero(~np.isin(context.test.ids, reference_ids))
    if not len(test_indices):
        raise CheckSkippedError("every test image is also a reference image for the distance scores")
    tables = [_compute_scores(context, context.outputs, _TEST_SET_INDEX, test_indices)]
    for set_index, dataset in enumerate(context.data.ood_sets.values()):
        outputs = context.compute_outputs(dataset.with_geometry(context.model.geometry), "OOD images")
        tables.append(_compute_scores(context, outputs, set_index, dataset.find_unique()[0]))
    return concatenate_tables(tables)


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes AUROC and FPR95 of every score in `table` on each OOD set, and of the primary score on their union."""
    is_in_distribution = table["set_index"] == _TEST_SET_INDEX
    test_rows = take_rows(table, is_in_distribution)
    score_names = [name for name in table if name not in ("id", "set_index", "image_index")]
    primary_score = next(name for name in _SCORE_PRIORITY if name in table)
    set_details = {}
    for set_index, (set_name, dataset) in enumerate(context.data.ood_sets.items()):
        ood_rows = take_rows(table, table["set_index"] == set_index)
        set_details[set_name] = {
            "images": len(ood_rows["id"]),
            "mean_confidence": float(ood_rows["confidence"].mean()),
            "scores": {
                name: {
                    "auroc": ood.estimate_auroc(test_rows[name], ood_rows[name]).as_dict(),
                    "fpr95": ood.estimate_fpr95(test_rows[name], ood_rows[name]).as_dict(),
                }
                for name in score_names
            },
            "surest": _render_most_confident(context, dataset, ood_rows),
        }
    details = {
        "headline": primary_score,
        "convention": "In-distribution is positive: FPR95 is the OOD acceptance rate at 95% in-distribution acceptance",
        "known_images": int(is_in_distribution.sum()),
        "sets": set_details,
    }
    result_table = {
        # An OOD image may also be a test image, so its row gets the complement of the id.
        "id": np.where(is_in_distribution, table["id"], ~table["id"]),
        "known_score": table[primary_score],
        "is_in_distribution": is_in_distribution,
    }
    return CheckResult(result_table, estimate_metrics(_METRICS, result_table), {"ood": details})


def _compute_scores(context: EvaluationContext, outputs: Outputs, set_index: int, image_indices: np.ndarray) -> Table:
    """Returns every score of the images at `image_indices` in `outputs`, with their `set_index` and `image_index`."""
    tables = []
    for start in range(0, len(image_indices), _CHUNK_SIZE):
        chunk = outputs.take(image_indices[start : start + _CHUNK_SIZE])
        distances = {name: chunk.feature_columns[name] for name in _DISTANCE_SCORES if name in chunk.feature_columns}
        tables.append({"id": chunk.ids} | ood.compute_logit_scores(context.model.head, chunk.logits) | distances)
    set_indices = np.full(len(image_indices), set_index, np.int16)
    return concatenate_tables(tables) | {"set_index": set_indices, "image_index": image_indices}


def _render_most_confident(context: EvaluationContext, dataset: ImageDataset, rows: Table) -> list[dict[str, object]]:
    """Returns thumbnails of the `rows` of `dataset` with the highest confidence, and their top classes' confidences."""
    model = context.model
    indices = rows["image_index"][np.argsort(-rows["confidence"], kind="stable")[:_GALLERY_SIZE]]
    images = dataset.with_geometry(model.geometry).read(indices)
    all_confidences = model.head.compute_mean_confidences(model.forward(images)[0].astype(float), np)
    gallery: list[dict[str, object]] = []
    for image, confidences in zip(images, all_confidences, strict=True):
        classes = np.sort(np.argsort(-confidences, kind="stable")[:_MAX_GALLERY_CLASS_COUNT])
        gallery.append(
            {
                "image": to_thumbnail(image),
                "classes": classes.tolist(),
                "confidences": round_points(confidences[classes]),
            }
        )
    return gallery


CHECK = Check(
    name="ood",
    version=1,
    metrics=_METRICS,
    run=run,
    summarize=summarize,
    dependencies=("ood", "training"),
    image_columns=("known_score",),
)
