"""`EvaluationContext`: one model, with the data and settings that its checks read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfrobust.config.measurement import MeasurementConfig
from tfrobust.core.outputs import Outputs
from tfrobust.core.results import Table
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.data import EvaluationData
from tfrobust.evaluation.executors.per_image import PerImageRunner
from tfrobust.metrics.coverage import compute_coverage
from tfrobust.metrics.predictions import Predictions
from tfrobust.models.predict import predict
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.policy.reference_embeddings import ReferenceEmbeddings, fit_reference
from tfrobust.stats.weighted_means import compute_sampling_weights


@dataclasses.dataclass(frozen=True, eq=False)
class EvaluationContext:
    """The argument of a check. Its cached properties depend only on its fields.

    Attributes:
        model: The model, which takes pixel values in [0, 1].
        test: The distinct test images at the model's input size, labeled with its output indices. The model's known
            training images are excluded, unless `is_training_data`.
        data: The datasets that all models share.
        settings: The measurement options.
        runner: Runs and caches the per-image tasks.
        is_training_data: Whether most test images are training images of the model, in which case none is excluded.
    """

    model: PreprocessedModel
    test: ImageDataset
    data: EvaluationData
    settings: MeasurementConfig
    runner: PerImageRunner = dataclasses.field(default_factory=PerImageRunner)
    is_training_data: bool = False

    def map_images(
        self, task_name: str, function: Callable[..., Table], dataset: ImageDataset, *arguments: Any
    ) -> Table:
        """Calls `function(model, shard, *arguments)` on shards of `dataset`, locally or on a cluster.

        Args:
            task_name: The label of the progress bar.
            function: A module-level function that returns a row for each image. Rows are cached, so a row must depend
                only on the model, the image, its label and `arguments`.
            dataset: The images to measure.
            *arguments: Numbers, text, arrays, and tuples or dataclasses of those. A dataclass field with
                `compare=False` is passed on, but is not part of the cache key.

        Returns:
            The concatenated rows, with the column "id".
        """
        return self.runner.map_images(task_name, function, self.model, dataset, arguments)

    def compute_logits(self, dataset: ImageDataset, task_name: str) -> np.ndarray:
        """Computes the logits `[S,N,K]` of `dataset`. `task_name` labels the progress bar."""
        return self.runner.compute_outputs(task_name, predict, self.model, dataset, ()).logits

    def compute_outputs(self, dataset: ImageDataset, task_name: str) -> Outputs:
        """Computes the logits of `dataset` and, if the model has features, `coverage`, `firing` and OOD distances."""
        arguments = (self.settings.threshold, self.reference)
        return self.runner.compute_outputs(task_name, _predict_with_features, self.model, dataset, arguments)

    @functools.cached_property
    def reference(self) -> ReferenceEmbeddings | None:
        """The embeddings of training images, or else of test images, if distance-based OOD scores are needed."""
        if not self.data.needs_reference or not self.model.info.features:
            return None
        return fit_reference(self.model, self.data.read_reference_images(), self.test, self.settings.seed)

    @functools.cached_property
    def outputs(self) -> Outputs:
        """The outputs of the single forward pass over `test` that all checks share."""
        return self.compute_outputs(self.test, "test images")

    @functools.cached_property
    def predictions(self) -> Predictions:
        """The predictions that `outputs` gives."""
        return Predictions.from_logits(self.model.head, self.outputs.logits, self.test.y_true)

    def compute_weights(self, y_true: np.ndarray) -> np.ndarray:
        """Computes the weights `[N]` that make the images of `test` with the labels `y_true` represent the test split.

        They undo the oversampling of rare classes, by `--limit` or by a check. The check depends on "class_sizes".
        """
        class_count = self.model.info.class_count
        label_to_class = self.model.class_mapping.map_labels(self.data.test, class_count)
        class_sizes = np.bincount(self.test.y_true, minlength=class_count)
        return compute_sampling_weights(
            y_true, class_sizes + self.data.count_omitted_images(label_to_class, class_count)
        )


def _predict_with_features(
    model: PreprocessedModel, dataset: ImageDataset, threshold: float, reference: ReferenceEmbeddings | None
) -> Outputs:
    def reduce_features(features: np.ndarray) -> Table:
        columns = {
            "coverage": compute_coverage(features, threshold),
            "firing": np.packbits(features > threshold, axis=1),
        }
        return columns | (reference.compute_scores(features) if reference else {})

    return predict(model, dataset, reduce_features)
