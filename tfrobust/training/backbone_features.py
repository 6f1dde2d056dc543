"""Precomputes the features of a frozen backbone, so that only the classifier head runs in each epoch."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.graph.freezing import freeze_function
from tfrobust.core.preprocessing import Shape
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.training.model_building.specification import ModelSpecification, extract_backbone

type FeatureFunction = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """The feature vectors `values` `[N,D]` and the labels `y_true` `[N]` of a set of images."""

    values: np.ndarray
    y_true: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def read(self, indices: np.ndarray | slice) -> np.ndarray:
        """Returns the feature vectors at `indices`."""
        return self.values[indices]


def build_feature_function(specification: ModelSpecification, image_shape: Shape) -> FeatureFunction:
    """Returns a frozen function from images of `image_shape` in [0, 1] to the inputs of the classifier head."""
    backbone = extract_backbone(specification.model, specification.head_layer_names)

    def extract_features(images: tf.Tensor) -> tf.Tensor:
        return backbone(specification.prepare_inputs(images), training=False)

    return freeze_function(extract_features, image_shape)


def compute_features(
    feature_function: FeatureFunction, dataset: ImageDataset, batch_size: int, *, quiet: bool
) -> Features:
    """Applies `feature_function` to `dataset` in batches of `batch_size`. Shows a progress bar unless `quiet`."""
    values = np.empty((0, 0), np.float32)
    with track_progress("Computing features", len(dataset), quiet=quiet) as advance:
        for batch_slice, images in dataset.iterate_batches(batch_size):
            batch_features = feature_function(images)
            if not batch_slice.start:
                values = np.empty((len(dataset), batch_features.shape[1]), np.float32)
            values[batch_slice] = batch_features
            advance(len(batch_features))
    return Features(values, dataset.y_true)
