"""A classifier in NumPy, so that checks are tested without TensorFlow."""

import dataclasses
import functools

import numpy as np

from tests import kit
from tfrobust.config.measurement import MeasurementConfig
from tfrobust.core.hashing import compute_digest
from tfrobust.core.model import FeatureLayer, ModelInfo, ModelSpec
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.data import EvaluationData
from tfrobust.models.loading import resolve_model


class NumpyModel:
    """A `Model` with the logits `relu(x @ hidden + offset) @ weights + bias`, or a linear one if `hidden` is None.

    `forward_image_count` counts the images of all forward passes. Other keyword arguments override fields of `info`.
    """

    def __init__(self, weights, bias=0.0, hidden=None, offset=0.0, shape=(28, 28, 1), **info):
        self.weights = np.asarray(weights, np.float32)
        self.bias = np.asarray(bias, np.float32)
        self.hidden = None if hidden is None else np.float32(hidden)
        self.offset = np.asarray(offset, np.float32)
        self.forward_image_count = 0
        default_info = ModelInfo(
            shape=shape,
            class_count=self.weights.shape[1],
            digest=compute_digest(self.weights, self.bias, self.hidden, self.offset),
            preprocessing=Preprocessing(range=(0, 1)),
            batch_size=256,
            features=None if hidden is None else FeatureLayer("hidden", len(self.weights)),
            no_features_reason="the model has no hidden nonlinear layer" if hidden is None else None,
            size_bytes=self.weights.nbytes,
        )
        self.info = dataclasses.replace(default_info, **info)

    def replace(self, **changes):
        """Returns a copy, with `changes` to the constructor's arguments."""
        arguments = {name: getattr(self, name) for name in ("weights", "bias", "hidden", "offset")}
        return NumpyModel(**arguments | {"shape": self.info.shape} | changes)

    def compute_features(self, images):
        rows = images.reshape(len(images), -1)
        return rows if self.hidden is None else np.maximum(rows @ self.hidden + self.offset, 0)

    def forward(self, images):
        self.forward_image_count += len(images)
        features = self.compute_features(images)
        return (features @ self.weights + self.bias)[None], None if self.hidden is None else features

    def compute_class_scores(self, images):
        return self.forward(images)[0][0]

    def compute_margin_gradient(self, images, predicted, target):
        gradient = (self.weights[:, predicted] - self.weights[:, target]).T
        if self.hidden is not None:
            gradient = (gradient * (self.compute_features(images) > 0)) @ self.hidden.T
        return self.compute_class_scores(images), gradient.reshape(images.shape)

    def release(self):
        pass


def fit_numpy_model(images, labels, width=64, steps=150, seed=0, **info):
    """Trains a `NumpyModel` on `images` `[N,H,W,C]` with scikit-learn."""
    import warnings

    from sklearn.neural_network import MLPClassifier

    batch_size = min(100, len(images))
    network = MLPClassifier(
        (width,), batch_size=batch_size, learning_rate_init=5e-3, random_state=seed, n_iter_no_change=999
    )
    with warnings.catch_warnings(action="ignore"):
        network.set_params(max_iter=max(1, steps * batch_size // len(images))).fit(
            images.reshape(len(images), -1), labels
        )
    hidden, weights = network.coefs_
    offset, bias = network.intercepts_
    if weights.shape[1] == 1:
        weights = np.pad(weights, ((0, 0), (1, 0)))
        bias = np.pad(bias, (1, 0))
    return NumpyModel(weights, bias, hidden, offset, images.shape[1:], **info)


@functools.cache
def _fit_digit_model(seed):
    return fit_numpy_model(*kit.load_digits("train", 3000), seed=seed)


def build_digit_model(seed=0, **changes):
    """Returns a new model with about 92% accuracy on `kit.load_digits()`."""
    return _fit_digit_model(seed).replace(**changes)


def build_evaluation_context(model, dataset=None, ood=None, validation=None, **settings):
    """Builds the `EvaluationContext` of any `Model`. `settings` are fields of `MeasurementConfig`."""
    config = MeasurementConfig(**settings)
    data = EvaluationData(config, kit.load_digits() if dataset is None else dataset, ood, validation)
    preprocessed = resolve_model(ModelSpec(source=model, class_names=config.classes), model, data.test)
    return EvaluationContext(
        preprocessed, preprocessed.align_dataset(data.test.take(data.test.find_unique()[0])), data, config
    )


def run_check(check, *arguments, **settings):
    """Returns the `CheckResult` of `check`. The other arguments are those of `build_evaluation_context`."""
    context = build_evaluation_context(*arguments, **settings)
    return check.summarize(check.run(context), context)
