"""Selection of the images on which a check fits a temperature or a decision rule: never scored or training images."""

import enum
from typing import NamedTuple

import numpy as np

from tfrobust.core.errors import CheckSkippedError
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.models.leakage import get_held_out_images, get_stored_training_ids
from tfrobust.policy.calibration import get_max_fit_count

_MIN_CROSS_FIT_COUNT = 20
_MIN_UNSEEN_FRACTION = 0.1


class FitSource(enum.IntEnum):
    """The images that parameters are fitted on."""

    VALIDATION = enum.auto()
    HELD_OUT = enum.auto()
    CROSS_FIT = enum.auto()

    def describe(self, fit_count: int) -> str:
        """Returns the display text for `fit_count` images from this source."""
        description = _SOURCE_DESCRIPTIONS[self]
        return description if self is FitSource.CROSS_FIT else f"{fit_count:,} {description}"


_SOURCE_DESCRIPTIONS = {
    FitSource.VALIDATION: "validation images",
    FitSource.HELD_OUT: "images held out of its training",
    FitSource.CROSS_FIT: "each half of the test images, for the other half",
}


class Fold(NamedTuple):
    """The `logits` `[S,N,K]` and `labels` `[N]` to fit on, and the `scored_rows` of the test images for that fit."""

    logits: np.ndarray
    labels: np.ndarray
    scored_rows: np.ndarray


def select_fit_folds(context: EvaluationContext, min_class_count: int = 1) -> tuple[FitSource, list[Fold]]:
    """Selects `--validation`, or else the model's held-out images, or else two folds of the test images.

    Args:
        context: The model and the datasets.
        min_class_count: The number of classes that validation or held-out images must have to be selected.

    Returns:
        The source, and folds whose `scored_rows` partition the test images.

    Raises:
        CheckSkippedError: If none of those sources is usable.
    """
    data = context.data
    info = context.model.info

    def create_fold(dataset: ImageDataset | None, source: FitSource) -> Fold | None:
        unseen = _select_unseen_images(context, dataset) if dataset else None
        if not unseen or len(np.unique(unseen.y_true)) < min_class_count:
            return None
        logits = context.compute_logits(unseen, _SOURCE_DESCRIPTIONS[source])
        return Fold(logits, unseen.y_true, np.arange(len(context.test)))

    if data.validation:
        is_presumed_trained = data.is_validation_training_split and get_stored_training_ids(info) is None
        validation = get_held_out_images(info, data.validation) or (None if is_presumed_trained else data.validation)
        if fold := create_fold(validation, FitSource.VALIDATION):
            return FitSource.VALIDATION, [fold]
    if fold := create_fold(data.read_held_out_images(info), FitSource.HELD_OUT):
        return FitSource.HELD_OUT, [fold]
    return FitSource.CROSS_FIT, _split_test_images(context)


def _select_unseen_images(context: EvaluationContext, dataset: ImageDataset) -> ImageDataset | None:
    """Returns the images of `dataset` that are neither test nor training images, or None if under 10% are."""
    model = context.model
    dataset = model.align_dataset(dataset.sample(get_max_fit_count(model.info), context.settings.seed))
    is_unseen = ~np.isin(dataset.ids, context.data.test.ids)
    if (training_ids := get_stored_training_ids(model.info)) is not None:
        is_unseen &= ~np.isin(dataset.ids, training_ids)
    return dataset.take(np.flatnonzero(is_unseen)) if is_unseen.mean() >= _MIN_UNSEEN_FRACTION else None


def _split_test_images(context: EvaluationContext) -> list[Fold]:
    """Splits the test images into stratified halves by id. Each half is scored with the fit on the other."""
    test = context.test
    seed = context.settings.seed
    if context.is_training_data:
        raise CheckSkippedError("the model was trained on these images; pass --validation")
    if len(test) < _MIN_CROSS_FIT_COUNT:
        raise CheckSkippedError(
            f"cross-fitting needs at least {_MIN_CROSS_FIT_COUNT} test images, got {len(test)}; "
            "pass more images, or --validation"
        )
    first_half = test.draw_indices(len(test) // 2, seed + 3)
    second_half = np.setdiff1d(np.arange(len(test)), first_half)
    folds = []
    for fit_half, scored_half in ((first_half, second_half), (second_half, first_half)):
        rows = fit_half[test.take(fit_half).draw_indices(get_max_fit_count(context.model.info), seed)]
        folds.append(Fold(context.outputs.logits[:, rows], test.y_true[rows], scored_half))
    return folds
