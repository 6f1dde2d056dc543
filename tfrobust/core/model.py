"""The backend-independent NumPy interface of a classifier, and the types that describe one."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfrobust.core.export_record import ExportRecord
from tfrobust.core.preprocessing import Preprocessing, Shape
from tfrobust.core.training_record import TrainingRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model source together with the user's options for loading it.

    Attributes:
        source: A path, a Keras model, a loaded SavedModel, or a function from images to class scores.
        name: The name of the model in messages and reports.
        preprocessing: The user-specified preprocessing. It overrides what the model stores or embeds.
        class_names: The user-specified class names in output order, or empty.
        data_format: The user-specified input layout, one of `DATA_FORMATS`.
        head: The user-specified key in `core.heads.HEADS`.
        layer: The name of the feature layer to use instead of the penultimate layer.
        output: The name of the output with the class scores, for a model with several outputs.
        mc_dropout: Whether dropout stays active at inference (Monte Carlo dropout).
        sample_count: The number of Monte Carlo samples of a stochastic model.
        seed: The seed of those samples.
        batch_size: The maximum number of images in a forward pass, or None to derive it from the available memory.
        imports: The modules that define custom layers.
        trust_model: Whether loading may run code from the model file.
    """

    source: Any
    name: str = "the model"
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    class_names: tuple[str, ...] = ()
    data_format: str | None = None
    head: str | None = None
    layer: str | None = None
    output: str | None = None
    mc_dropout: bool = False
    sample_count: int = 16
    seed: int = 0
    batch_size: int | None = None
    imports: tuple[str, ...] = ()
    trust_model: bool = False

    @property
    def path(self) -> str | None:
        """The model's file or directory, or None for an in-memory model."""
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None


@dataclasses.dataclass(frozen=True)
class InputLayout:
    """The tensor layout in which a model takes images.

    Attributes:
        shape: Image height, width and channels.
        dimensions: Shape of one image in the input tensor, such as (3, 224, 224) or (784,).
        data_format: One of `DATA_FORMATS`. With "channels_first", a flattened image is stored one channel at a time.
        fixed_batch_size: The model's fixed batch size, or None if it is dynamic.
        is_assumed: The order of the color values is a convention that neither the model nor a flag confirms.
        is_unbatched: Each image needs a call of its own, because the model quantizes by the range of its batch.
    """

    shape: Shape
    dimensions: tuple[int, ...]
    data_format: str = "channels_last"
    fixed_batch_size: int | None = None
    is_assumed: bool = False
    is_unbatched: bool = False

    def convert(self, images: Any, xp: Any) -> Any:
        """Converts `images` `[N,H,W,C]` to the input tensor's layout. `xp` is `numpy` or `tensorflow`."""
        if self.data_format == "channels_first":
            images = xp.transpose(images, [0, 3, 1, 2])
        return (
            images
            if tuple(images.shape[1:]) == self.dimensions
            else xp.reshape(images, [self.fixed_batch_size or -1, *self.dimensions])
        )


class FeatureLayer(NamedTuple):
    """The layer whose activations are a model's features.

    Attributes:
        name: The layer name.
        width: The number of features, D.
        always_positive: Whether the activation is strictly positive, as a sigmoid is.
    """

    name: str
    width: int
    always_positive: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The properties of a loaded model.

    Attributes:
        shape: The height, width and channel count of an input image.
        layout: The layout of the input tensor. None for a model that has no input tensor, such as an ensemble.
        class_count: The number of classes, K. It is 2 for a model with one output unit.
        head: The key in `core.heads.HEADS` that defines the meaning of the logits.
        digest: A hash that changes whenever the outputs could. None if it cannot be computed, which disables caching.
        preprocessing: A backend reports what the model stores or embeds. The `models` package resolves the rest.
        class_names: The class names in output order, or empty if they are unknown.
        sample_count: The number of Monte Carlo samples in a prediction, S.
        batch_size: The recommended batch size, based on memory use. Any batch size works.
        device: Where it runs in this process: "CPU", or "GPU" followed by the product name. None for a Python function,
            whose device is unknown.
        features: The feature layer, or None if the model has none.
        no_features_reason: The reason why `features` is None.
        no_gradient_reason: The reason why `compute_margin_gradient` is unavailable, or None if it is available.
        rounds_values: Whether gradients use the straight-through estimator for rounding operations.
        batch_dependence_cause: An operation in the graph that mixes the images of a batch, if one is known.
        is_exportable: Whether `export` supports the model, which requires a TensorFlow graph that a CPU can run.
        size_bytes: The size of the inference weights, or of the files for TFLite, ONNX and exports.
        training: The training record, if `train` produced the model.
        export: The export record, if `export` produced the model.
        facts: JSON data for the report: `format`, `parameters`, `sparsity` by layer and `pruned`.
        notes: Remarks that are needed to interpret the model's metrics.
    """

    shape: Shape
    layout: InputLayout | None = None
    class_count: int
    head: str = "softmax"
    digest: str | None = None
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    class_names: tuple[str, ...] = ()
    sample_count: int = 1
    batch_size: int = 64
    device: str | None = "CPU"
    features: FeatureLayer | None = None
    no_features_reason: str | None = None
    no_gradient_reason: str | None = None
    rounds_values: bool = False
    batch_dependence_cause: str | None = None
    is_exportable: bool = False
    size_bytes: int | None = None
    training: TrainingRecord | None = None
    export: ExportRecord | None = None
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def is_on_gpu(self) -> bool:
        """Whether all of the model runs on a GPU."""
        return self.device is not None and self.device.startswith("GPU")


class Model(Protocol):
    """A classifier of float32 images `[N,H,W,C]`, for any N ≥ 1.

    A backend's model takes the pixel values that it was trained on. Checks receive it wrapped in a `PreprocessedModel`,
    which takes pixels from 0 to 1. The result for an image does not depend on the rest of its batch. A model is
    picklable, so that it can be sent to the workers of a cluster.
    """

    @property
    def info(self) -> ModelInfo:
        """The properties of the model."""

    def forward(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the logits `[S,N,K]` of `images`, plus the head's extra logits, and the features `[N,D]` or None."""

    def compute_class_scores(self, images: np.ndarray) -> np.ndarray:
        """Returns scores `[N,K]` whose argmax is the prediction for `images` with sampling disabled."""

    def compute_margin_gradient(
        self, images: np.ndarray, predicted_classes: np.ndarray, target_classes: np.ndarray, /
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the class scores of `images`, and the gradient of each image's margin with respect to its pixels.

        The margin is the score of the image's class in `predicted_classes` minus that of its class in `target_classes`.
        """

    def release(self) -> None:
        """Frees compiled functions and buffers. The model remains usable."""
