"""Temperature scaling, shared by `check` and `export`."""

import numpy as np

from tfrobust.core.heads import Head
from tfrobust.core.model import ModelInfo
from tfrobust.metrics import calibration
from tfrobust.metrics.predictions import Predictions

_SATURATED_CONFIDENCE = 0.9999


def get_max_fit_count(info: ModelInfo) -> int:
    """Returns the maximum number of images on which to fit the temperature of the model that `info` describes."""
    return calibration.get_max_fit_count(info.class_count * info.sample_count)


def fit_model_temperature(head: Head, logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns T = argmin loss(`logits` / T, `labels`), as in temperature scaling (Guo et al. 2017).

    Args:
        head: Supplies the loss.
        logits: `[S,N,K]`, for held-out images.
        labels: `[N]`.

    Returns:
        The temperature, or 1 for a head that has none. It may be one of `calibration.TEMPERATURE_BOUNDS`, as when
        there are no misclassifications. It exceeds the upper bound if the logits are so large that the optimum does.
    """
    if head.fit_loss is None:
        return 1.0
    temperature = calibration.fit_temperature(head, logits, labels)
    if temperature == calibration.TEMPERATURE_BOUNDS[1] and (scale := float(logits.std(axis=-1).mean())) > 1:
        relative_temperature = calibration.fit_temperature(head, logits / scale, labels)
        if relative_temperature not in calibration.TEMPERATURE_BOUNDS:
            return scale * relative_temperature
    return temperature


def fit_serving_temperature(head: Head, logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns `fit_model_temperature` for an export, raised if necessary to keep confidences from saturating.

    A threshold cannot separate confidences that all round to 1 in float32. Without misclassifications in `logits` the
    loss has no minimum, and the result is the smallest power of 2, from 1 on, at which some confidence is not
    saturated.
    """
    temperature = fit_model_temperature(head, logits, labels)
    if temperature == calibration.TEMPERATURE_BOUNDS[0]:
        temperature = 1.0
    while (
        head.fit_loss
        and Predictions.from_logits(head, logits, labels, temperature).confidence.min() > _SATURATED_CONFIDENCE
    ):
        temperature *= 2
    return temperature
