"""The rotation check: Maeda et al.'s confidence by angle, for one image and averaged over a sample."""

from typing import NamedTuple

import numpy as np

from tfrobust.core.errors import CheckSkippedError
from tfrobust.core.results import LOWER_IS_BETTER, CheckResult, Metric, Table, estimate_metrics, round_points
from tfrobust.core.runtime.prefetch import prefetch_map
from tfrobust.corruptions import rotate
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.thumbnails import to_thumbnail
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.checks.temperature import fit_temperatures
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.metrics.predictions import Predictions
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.stats.estimators import make_bounded_mean_estimator

_SAMPLE_SIZE = 48
_PREVIEW_ANGLES = np.arange(0, 361, 30)
_MAX_SMALL_PIXEL_COUNT = 64 * 64
_METRICS = {
    "rotation_overconfidence": Metric(
        "overconfidence under rotation", LOWER_IS_BETTER, ("overconfidence",), make_bounded_mean_estimator(-1.0, 1.0)
    )
}


class _AngleSteps(NamedTuple):
    """The degrees between consecutive angles, for the single image and for the sample."""

    single_image: int
    sample: int


def run(context: EvaluationContext) -> Table:
    """Returns the `confidence` and `correct` `[N,angles]` of a sample of test images over a full rotation."""
    sample = context.test.take(context.test.draw_indices(_SAMPLE_SIZE, context.settings.seed))
    return context.map_images("rotation", _predict_rotated, sample, _get_angle_steps(context).sample)


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes the mean confidence minus the accuracy over all angles in `table`, and the curves by angle."""
    angle_count = table["confidence"].shape[1]
    mean_curves = {
        "images": len(table["id"]),
        "angles": list(range(0, 361, 360 // angle_count)),
        "confidence": round_points(np.resize(table["confidence"].mean(axis=0), angle_count + 1)),
        "accuracy": round_points(np.resize(table["correct"].mean(axis=0), angle_count + 1)),
    }
    details = {"image": _compute_single_image_curves(context), "mean": mean_curves}
    return CheckResult(table, estimate_metrics(_METRICS, table), {"rotation": details})


def _get_angle_steps(context: EvaluationContext) -> _AngleSteps:
    """Returns coarser steps for large inputs, since a photo costs about a thousand times as much as a digit."""
    height, width, _ = context.model.info.shape
    return _AngleSteps(5, 15) if height * width <= _MAX_SMALL_PIXEL_COUNT else _AngleSteps(10, 45)


def _compute_rotated_logits(model: PreprocessedModel, images: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Returns the logits `[S, images × angles, K]` of `images` rotated by each of `angles`."""
    image_indices = np.arange(len(images)).repeat(len(angles))
    row_angles = np.tile(angles, len(images))
    batch_size = model.info.batch_size
    chunks = [slice(start, start + batch_size) for start in range(0, len(image_indices), batch_size)]
    batches = prefetch_map(lambda chunk: rotate(images[image_indices[chunk]], row_angles[chunk]), chunks)
    return np.concatenate([model.forward(batch)[0] for batch in batches], axis=1)


def _predict_rotated(model: PreprocessedModel, dataset: ImageDataset, angle_step: int) -> Table:
    angles = np.arange(0, 360, angle_step)
    logits = _compute_rotated_logits(model, dataset.read(), angles)
    predictions = Predictions.from_logits(model.head, logits, dataset.y_true.repeat(len(angles)))
    confidence = predictions.confidence.reshape(len(dataset), -1)
    is_correct = predictions.is_correct.reshape(len(dataset), -1)
    return {"confidence": confidence, "correct": is_correct, "overconfidence": (confidence - is_correct).mean(axis=1)}


def _compute_single_image_curves(context: EvaluationContext) -> dict[str, object]:
    """Reproduces figure 2 of the paper: one image's confidence by angle, before and after temperature scaling."""
    model = context.model
    index = context.data.rotation_index
    sample = model.align_dataset(context.data.full_test.take(np.array([index])))
    images = sample.read()
    angles = np.arange(0, 361, _get_angle_steps(context).single_image)
    logits = _compute_rotated_logits(model, images, angles)
    placeholder_labels = np.zeros_like(angles)
    predictions = Predictions.from_logits(model.head, logits, placeholder_labels)
    try:
        temperature = fit_temperatures(context).geometric_mean
    except CheckSkippedError:
        calibrated_confidence = None
    else:
        calibrated = Predictions.from_logits(model.head, logits, placeholder_labels, temperature)
        calibrated_confidence = round_points(calibrated.confidence)
    previews = rotate(images.repeat(len(_PREVIEW_ANGLES), axis=0), _PREVIEW_ANGLES)
    return {
        "index": index,
        "label": int(sample.y_true[0]),
        "angles": angles.tolist(),
        "confidence": round_points(predictions.confidence),
        "confidence_calibrated": calibrated_confidence,
        "predicted": predictions.y_pred.tolist(),
        "strip": [to_thumbnail(preview) for preview in previews],
    }


CHECK = Check(
    name="rotation",
    version=1,
    metrics=_METRICS,
    run=run,
    summarize=summarize,
    dependencies=("rotation_image", "validation", "held_out"),
)
