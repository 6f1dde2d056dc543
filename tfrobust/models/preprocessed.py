"""`PreprocessedModel`: a model together with its preprocessing and class mapping."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from tfrobust.core.errors import InputError, MachineError, NotFiniteError, summarize_error, translate_resource_errors
from tfrobust.core.heads import HEADS, Head
from tfrobust.core.model import Model, ModelInfo
from tfrobust.core.preprocessing import Geometry, Preprocessing
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.class_mapping import ClassMapping


class ModelExecutionError(InputError):
    """A model that opened successfully raised an error during inference."""


@dataclasses.dataclass(frozen=True, eq=False)
class PreprocessedModel:
    """A `Model` that takes RGB or grayscale images with pixels from 0 to 1, whatever its backend expects.

    Attributes:
        backend: The wrapped model.
        preprocessing: The resolved preprocessing.
        class_mapping: The mapping from labels to output indices.
        description: One line on the preprocessing and classes, with the origin of each choice.
        notes: Report notes, in addition to those of `backend`.
        failure: The message of the error that it raised during preprocessing validation, if any.
    """

    backend: Model
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    class_mapping: ClassMapping = dataclasses.field(default_factory=ClassMapping)
    description: str = ""
    notes: tuple[str, ...] = ()
    failure: str | None = None

    @functools.cached_property
    def info(self) -> ModelInfo:
        """The backend's info, with the resolved preprocessing and class names."""
        info = self.backend.info
        notes = (*info.notes, *self.notes)
        return dataclasses.replace(
            info, preprocessing=self.preprocessing, class_names=self.class_mapping.names, notes=notes
        )

    @property
    def head(self) -> Head:
        """The head that converts its logits to probabilities."""
        return HEADS[self.info.head]

    @property
    def geometry(self) -> Geometry:
        """How images are resized to its input shape."""
        return self.preprocessing.to_geometry(self.info.shape)

    def align_dataset(self, dataset: ImageDataset) -> ImageDataset:
        """Returns `dataset` at the model's input size, with its labels mapped to output indices."""
        dataset = dataset.with_geometry(self.geometry)
        if dataset.labels is None:
            return dataset
        labels = self.class_mapping.map_labels(dataset, self.info.class_count)[dataset.labels]
        return dataclasses.replace(
            dataset, labels=labels, class_names=self.class_mapping.names, has_directory_labels=False
        )

    def forward(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the logits and features of `images`. Raises `NotFiniteError` if a logit is NaN or infinite."""
        with translate_execution_errors():
            logits, features = self.backend.forward(self.preprocessing.normalize(images))
        if not np.isfinite(logits).all():
            raise NotFiniteError("the model gives NaN or infinite outputs")
        return logits, features

    def compute_class_scores(self, images: np.ndarray) -> np.ndarray:
        """Returns the class scores `[N,K]` of `images`, with sampling disabled."""
        with translate_execution_errors():
            return self.backend.compute_class_scores(self.preprocessing.normalize(images))

    def compute_margin_gradient(
        self, images: np.ndarray, predicted_classes: np.ndarray, target_classes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the class scores, and the logit margin's gradient with respect to `images`, before normalization."""
        with translate_execution_errors():
            inputs = self.preprocessing.normalize(images)
            scores, gradient = self.backend.compute_margin_gradient(inputs, predicted_classes, target_classes)
        scale, _ = self.preprocessing.compute_scale_and_offset(images.shape[-1])
        if (scale != 1).any():
            gradient = gradient * (scale[0] if (scale == scale[0]).all() else scale)
        return scores, gradient[..., ::-1] if self.preprocessing.channel_order == "bgr" else gradient

    def release(self) -> None:
        """Frees the backend's compiled functions. The model remains usable."""
        self.backend.release()


@contextlib.contextmanager
def translate_execution_errors() -> Iterator[None]:
    """Converts any exception from a backend to `ModelExecutionError`, except resource errors."""
    try:
        with translate_resource_errors():
            yield
    except (MachineError, ModelExecutionError):
        raise
    except Exception as error:
        raise ModelExecutionError(f"The model failed while running: {summarize_error(error)}") from error
