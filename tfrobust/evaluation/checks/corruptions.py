"""The corruptions check: accuracy and confidence on corrupted images.

A cell is one pair of a corruption kind and a severity. A draw is one image under one cell.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from tfrobust.core.results import (
    HIGHER_IS_BETTER,
    CheckResult,
    Metric,
    Table,
    concatenate_tables,
    estimate_metrics,
    take_rows,
)
from tfrobust.corruptions import SEVERITY_COUNT, SUITES, choose_suite, corrupt
from tfrobust.data.images.thumbnails import to_thumbnail
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.perturbations.corrupted_predictions import CorruptionPlan, predict_corrupted
from tfrobust.evaluation.perturbations.image_sizes import classify_image_type, get_working_side_length, is_expensive
from tfrobust.metrics import calibration
from tfrobust.metrics.one_vs_rest import RECALL
from tfrobust.stats.image_random import ImageRandom
from tfrobust.stats.weighted_means import BALANCED_MEAN, WEIGHTED_PROPORTION, estimate_weighted_proportion

_DEFAULT_DRAW_COUNT = 10_000
_EXPENSIVE_DRAW_COUNT = 2_000
# With this many draws per image, the sampling of test images accounts for nearly all of the interval's width.
_MAX_DRAWS_PER_IMAGE = 15
_RARE_CLASS_FRACTION = 0.5
_MIN_DRAWS_FOR_ECE = 500
_PREVIEW_SEVERITY = 3
_PREVIEW_SIZE = 96
_METRICS = {
    "corruption_accuracy": Metric(
        "corruption accuracy",
        HIGHER_IS_BETTER,
        ("corruption_accuracy", "weight"),
        WEIGHTED_PROPORTION,
        is_headline=True,
        is_fraction=True,
    ),
    "balanced_corruption_accuracy": Metric(
        "balanced corruption accuracy",
        HIGHER_IS_BETTER,
        ("corruption_accuracy", "label"),
        BALANCED_MEAN,
        is_fraction=True,
    ),
}
_CLASS_METRICS = {
    "corruption_recall": Metric(
        "corruption recall", HIGHER_IS_BETTER, ("corruption_accuracy",), RECALL, is_fraction=True
    )
}


def run(context: EvaluationContext) -> Table:
    """Returns the table of `predict_corrupted` for a sample of the test images.

    It also has each image's `label`, `weight`, `draw_count` and `clean_correct`. Unused draws are padded with zeros.
    """
    suite, kinds = _select_corruptions(context)
    draw_counts = _allocate_draws(context, len(kinds) * SEVERITY_COUNT)
    tables = []
    for draw_count in np.unique(draw_counts[draw_counts > 0]).tolist():
        indices = np.flatnonzero(draw_counts == draw_count)
        plan = CorruptionPlan(suite, kinds, draw_count, context.settings.seed, context.data.image_cache)
        table = context.map_images("corruptions", predict_corrupted, context.test.take(indices), plan)
        padding = ((0, 0), (0, draw_counts.max() - draw_count))
        padded_columns = {name: np.pad(column, padding) for name, column in table.items() if column.ndim == 2}
        tables.append(table | padded_columns | {"index": indices})
    table = concatenate_tables(tables)
    table = take_rows(table, table["index"].argsort())
    indices = table.pop("index")
    labels = context.test.y_true[indices]
    return table | {
        "label": labels,
        "weight": context.compute_weights(labels),
        "draw_count": draw_counts[indices],
        "clean_correct": context.predictions.is_correct[indices],
    }


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes the accuracy over all draws in `table`, and by corruption kind and severity."""
    suite, kinds = _select_corruptions(context)
    kind_indices, severity_indices = np.divmod(table["cell"], SEVERITY_COUNT)
    severity_masks = [severity_indices == index for index in range(SEVERITY_COUNT)]
    draw_count = int(table["draw_count"].sum())
    details = {
        "suite": suite,
        "draws": draw_count,
        "full_grid": draw_count == len(context.test) * len(kinds) * SEVERITY_COUNT,
        "by_kind": {
            kind: _summarize_draws(table, kind_indices == index)
            | {"by_severity": [_summarize_draws(table, (kind_indices == index) & mask) for mask in severity_masks]}
            for index, kind in enumerate(kinds)
        },
        "by_severity": [_summarize_draws(table, mask) | _summarize_calibration(table, mask) for mask in severity_masks],
        "largest_recall_loss": _find_largest_recall_loss(table, kinds),
        "strip": _render_previews(context, suite, kinds),
        "strip_severity": _PREVIEW_SEVERITY,
    }
    notes = []
    training = context.model.info.training
    if augmented_kinds := [kind for kind in kinds if training and kind in training.augmented_kinds]:
        other_kinds = _summarize_draws(table, ~np.isin(kinds, augmented_kinds)[kind_indices])
        details |= {"augmented_kinds": augmented_kinds, "other_kinds": other_kinds}
        note = (
            f"The model was trained with augmentations that resemble these corruptions: {', '.join(augmented_kinds)}."
        )
        if other_kinds["images"]:
            note += f" Its accuracy on the other kinds is {other_kinds['accuracy']['value']:.1%}."
        notes.append(note)
    return CheckResult(table, estimate_metrics(_METRICS, table), {"corruptions": details}, notes=tuple(notes))


def average_by_image(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Averages `values` `[N,draws]` over the draws in `mask`, for each image that has any.

    Draws of one image are correlated, whereas these means are independent.
    """
    draw_counts = mask.sum(axis=1)
    return values.sum(axis=1, where=mask, dtype=np.float64)[draw_counts > 0] / draw_counts[draw_counts > 0]


def _select_corruptions(context: EvaluationContext) -> tuple[str, tuple[str, ...]]:
    """Returns the name of the suite, and the kinds to apply: those of the suite in its order, then any others."""
    requested_kinds = context.settings.corruption_kinds
    suite = context.settings.corruption_suite
    if suite is None:
        default_suite = "digits" if classify_image_type(context.test) == "small_gray" else "common"
        suite = choose_suite(requested_kinds, default_suite)
    suite_kinds = [kind for kind in SUITES[suite] if kind in requested_kinds or not requested_kinds]
    return suite, (*suite_kinds, *sorted(set(requested_kinds) - set(suite_kinds)))


def _get_sample_sizes(context: EvaluationContext, cell_count: int) -> tuple[int, int]:
    """Returns the number of test images to corrupt, and the number of draws per image, out of `cell_count`."""
    settings = context.settings
    image_count = len(context.test)
    if settings.full_grid:
        return image_count, cell_count
    if draw_count := settings.corruption_draws:
        return min(image_count, draw_count), min(cell_count, math.ceil(draw_count / image_count))
    draw_count = _EXPENSIVE_DRAW_COUNT if is_expensive(context.test) else _DEFAULT_DRAW_COUNT
    draws_per_image = round(draw_count / image_count + 0.25)
    return min(image_count, _DEFAULT_DRAW_COUNT), max(1, min(draws_per_image, cell_count, _MAX_DRAWS_PER_IMAGE))


def _allocate_draws(context: EvaluationContext, cell_count: int) -> np.ndarray:
    """Returns the number of draws `[N]` for each test image, which is 0 outside the sample.

    Draws are proportional to the class sizes. A class with under half of the mean size is then raised to half of the
    mean number of draws per class: first by more of its images, and then by up to 15 draws per image.
    """
    test = context.test
    seed = context.settings.seed
    image_count, draws_per_image = _get_sample_sizes(context, cell_count)
    draw_counts = np.zeros(len(test), int)
    draw_counts[test.draw_indices(image_count, seed)] = draws_per_image
    classes, class_sizes = np.unique(test.y_true, return_counts=True)
    min_class_draws = _RARE_CLASS_FRACTION * draw_counts.sum() / len(classes)
    for class_index in classes[class_sizes < _RARE_CLASS_FRACTION * class_sizes.mean()]:
        indices = np.flatnonzero(test.y_true == class_index)
        indices = indices[test.take(indices).draw_indices(math.ceil(min_class_draws / draws_per_image), seed)]
        draw_count = min(round(min_class_draws / len(indices)), cell_count, _MAX_DRAWS_PER_IMAGE)
        draw_counts[indices] = max(draws_per_image, draw_count)
    return draw_counts


def _drop_padding(table: Table, mask: np.ndarray) -> np.ndarray:
    return mask & (np.arange(mask.shape[1]) < table["draw_count"][:, None])


def _find_largest_recall_loss(table: Table, kinds: tuple[str, ...]) -> dict[str, Any] | None:
    """Returns the class and corruption kind whose loss of recall has the highest lower bound, if that is positive.

    The loss is paired with the same images' clean results. The bounds hold jointly for all classes and kinds.
    """
    pair_count = len(kinds) * len(np.unique(table["label"]))
    critical_score = -special.ndtri(0.025 / pair_count)
    largest_bound = 0.0
    largest_loss = None
    for index, kind in enumerate(kinds):
        mask = _drop_padding(table, table["cell"] // SEVERITY_COUNT == index)
        if not (rows := mask.any(axis=1)).any():
            continue
        classes, groups, sizes = np.unique(table["label"][rows], return_inverse=True, return_counts=True)
        losses = table["clean_correct"][rows] - average_by_image(table["correct"], mask)
        mean_losses = np.bincount(groups, losses) / sizes
        # As in a paired comparison, one pseudo observation is added in each direction.
        standard_errors = np.sqrt(np.bincount(groups, np.square(losses - mean_losses[groups])) + 2) / sizes
        bounds = mean_losses - critical_score * standard_errors
        if bounds[group := bounds.argmax()] > largest_bound:
            largest_bound = bounds[group]
            is_in_class = groups == group
            largest_loss = {
                "class_index": int(classes[group]),
                "kind": kind,
                "image_count": int(sizes[group]),
                "clean_recall": float(table["clean_correct"][rows][is_in_class].mean()),
                "recall": float(average_by_image(table["correct"], mask)[is_in_class].mean()),
            }
    return largest_loss


def _summarize_draws(table: Table, mask: np.ndarray) -> dict[str, Any]:
    """Returns the count, accuracy and mean confidence of the draws in `mask` `[N,draws]`, or None for no draws."""
    mask = _drop_padding(table, mask)
    if not mask.any():
        return {"images": 0, "accuracy": None, "confidence": None}
    rows = mask.any(axis=1)
    # Images with more draws are in `mask` more often. Each group of them is weighted by its share of draws in `mask`.
    draw_counts, groups, sizes = np.unique(table["draw_count"][rows], return_inverse=True, return_counts=True)
    weights = table["weight"][rows] * (np.bincount(groups, mask[rows].sum(axis=1)) / sizes / draw_counts)[groups]
    return {
        "images": int(mask.sum()),
        "accuracy": estimate_weighted_proportion(average_by_image(table["correct"], mask), weights).as_dict(),
        "confidence": float(np.average(average_by_image(table["confidence"], mask), weights=weights)),
    }


def _summarize_calibration(table: Table, mask: np.ndarray) -> dict[str, float | None]:
    """Returns the ECE of the draws in `mask`, after a systematic subsample of those of the oversampled classes."""
    mask = _drop_padding(table, mask)
    draw_weights = table["weight"] / table["draw_count"]
    keep_rates = np.repeat(draw_weights / draw_weights.max(), mask.sum(axis=1))
    is_kept = np.diff(np.floor(keep_rates.cumsum()), prepend=0) > 0
    confidence = table["confidence"][mask][is_kept]
    if len(confidence) < _MIN_DRAWS_FOR_ECE:
        return {"ece": None, "ece_if_calibrated": None}
    return {
        "ece": calibration.compute_ece(confidence, table["correct"][mask][is_kept]),
        "ece_if_calibrated": calibration.compute_ece_floor(confidence),
    }


def _render_previews(context: EvaluationContext, suite: str, kinds: tuple[str, ...]) -> list[dict[str, str]]:
    """Returns thumbnails of one test image, clean and under each of `kinds`."""
    sample = context.test.take(context.test.draw_indices(1, context.settings.seed))
    [image] = sample.read_unresized(np.arange(1), get_working_side_length(sample.shape))
    previews = {"clean": image} | {
        kind: corrupt(image[None], suite, kind, _PREVIEW_SEVERITY, ImageRandom(sample.ids))[0] / 255 for kind in kinds
    }
    return [{"kind": kind, "image": to_thumbnail(preview, _PREVIEW_SIZE)} for kind, preview in previews.items()]


CHECK = Check(
    name="corruptions",
    version=2,
    metrics=_METRICS,
    class_metrics=_CLASS_METRICS,
    run=run,
    summarize=summarize,
    settings=("corruption_suite", "corruption_kinds", "corruption_draws", "full_grid"),
    dependencies=("class_sizes",),
    image_columns=("corruption_accuracy",),
)
