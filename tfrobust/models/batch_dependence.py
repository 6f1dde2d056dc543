"""Tests that a model's output for an image does not depend on the batch that holds the image.

Each image is run in a batch and unbatched, which changes the batch's size and composition and the image's index in it.
"""

import contextlib

import numpy as np
from scipy import special

from tfrobust.core.errors import InputError
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.preprocessed import ModelExecutionError, PreprocessedModel

MAX_PROBABILITY_CHANGE = 0.01
_FIRST_IMAGE_COUNT = 4
_SECOND_IMAGE_COUNT = 32
_BATCH_SIZE = 8
_SCORE_TOLERANCE = 1e-3
_REPETITION_COUNT = 16
_CANDIDATE_COUNT = 2
_MIN_T_STATISTIC = 6.0  # Zero-mean normal noise exceeds it with probability 2.4e-5.
_MIN_LOG_ODDS_CHANGE = 0.02  # Half of the smallest change that moves a probability by 0.01.
_JITTER = 1 / 255
_MIN_GAIN = 0.9
_COMMON_CAUSES = (
    "batch normalization in training mode, a statistic or softmax over the batch axis, or state kept between calls"
)
_RANDOMNESS_NOTE = (
    "The model's probabilities for an image vary by more than 0.01 between calls, from sampling or rounding. "
    "Its metrics describe one call for each image."
)


def require_batch_independence(model: PreprocessedModel, dataset: ImageDataset) -> tuple[str, ...]:
    """Raises `InputError` if a probability moves by more than `MAX_PROBABILITY_CHANGE` with the image's batch.

    Most models pass on four images of `dataset`. Saturated probabilities can hide a dependence, so more images are
    run if any score changes at all.

    Returns:
        A note for the report if probabilities move only at random.
    """
    dataset = dataset.with_geometry(model.geometry)
    for image_count in (_FIRST_IMAGE_COUNT, _SECOND_IMAGE_COUNT):
        images = np.array(dataset.sample(image_count, seed=0).read())
        images[1::4] /= 2  # Statistics such as the maximum are otherwise equal for most images.
        batches = np.split(images, range(_BATCH_SIZE, len(images), _BATCH_SIZE))
        batched_scores = np.concatenate([model.compute_class_scores(batch) for batch in batches])
        unbatched_scores = np.stack([_compute_unbatched_scores(model, image) for image in images])
        if np.allclose(batched_scores, unbatched_scores, rtol=1e-5, atol=_SCORE_TOLERANCE, equal_nan=True):
            return ()
    changes = np.abs(_compute_probabilities(model, batched_scores) - _compute_probabilities(model, unbatched_scores))
    rows = [row for row in np.argsort(-changes.max(axis=1)) if changes[row].max() > MAX_PROBABILITY_CHANGE]
    for row in rows[:_CANDIDATE_COUNT]:
        batch_index, index = divmod(row, _BATCH_SIZE)
        if _is_systematic(model, batches[batch_index], index, int(changes[row].argmax())):
            raise InputError(
                "The model's output for an image depends on its batch, so its metrics would depend on the order of the "
                f"data. A probability differs by {changes[row].max():.3f} between the image alone and in a batch, and "
                f"the limit is {MAX_PROBABILITY_CHANGE}.\n"
                f"Likely cause: {model.info.batch_dependence_cause or _COMMON_CAUSES}.\n"
                "Save the model in inference mode (training=False, or eval() in PyTorch), with no batch statistics."
            )
    return (_RANDOMNESS_NOTE,) if rows else ()


def _compute_unbatched_scores(model: PreprocessedModel, image: np.ndarray) -> np.ndarray:
    with contextlib.suppress(ModelExecutionError):  # A model that squeezes all axes of length 1 needs two rows.
        return model.compute_class_scores(image[None])[0]
    return model.compute_class_scores(np.stack([image, image]))[0]


def _compute_probabilities(model: PreprocessedModel, scores: np.ndarray) -> np.ndarray:
    """Converts class scores `[N,K]` to probabilities. NaN becomes 0, so that it differs from a finite output."""
    logits = np.pad(scores.astype(float), ((0, 0), (0, model.head.extra_logit_count)))[None]
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.exp(model.head.compute_log_probabilities(logits, np)))


def _compute_log_odds(scores: np.ndarray, class_index: int) -> np.ndarray:
    return scores[:, class_index] - special.logsumexp(np.delete(scores, class_index, axis=1), axis=1)


def _is_systematic(model: PreprocessedModel, batch: np.ndarray, index: int, class_index: int) -> bool:
    """Returns whether the score of `class_index` for `batch[index]` has a consistent offset when it runs unbatched.

    Reduced-precision kernels round differently at each batch size, and sampled layers draw new noise at each call.
    Both differences have zero mean over slightly perturbed versions of the image, whereas a dependence persists.
    """
    jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, (_REPETITION_COUNT, *batch.shape[1:]))
    gains = np.linspace(_MIN_GAIN, 1, _REPETITION_COUNT)[:, None, None, None]
    variants = np.clip(batch[index] * gains + jitter, 0, 1).astype(np.float32)
    batches = (np.concatenate([batch[:index], variant[None], batch[index + 1 :]]) for variant in variants)
    batched_scores = np.stack([model.compute_class_scores(images)[index] for images in batches])
    unbatched_scores = np.stack([_compute_unbatched_scores(model, variant) for variant in variants])
    with np.errstate(invalid="ignore"):
        differences = _compute_log_odds(batched_scores, class_index) - _compute_log_odds(unbatched_scores, class_index)
    if not np.isfinite(differences).all():
        return True
    standard_error = differences.std(ddof=1) / np.sqrt(_REPETITION_COUNT)
    return abs(differences.mean()) > max(_MIN_T_STATISTIC * standard_error, _MIN_LOG_ODDS_CHANGE)
