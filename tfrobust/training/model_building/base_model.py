"""Loads the model given as `--model`, and resolves its preprocessing and classes as `check` does."""

import dataclasses
import math
from typing import Any

import numpy as np

from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
from tfrobust.backends.tensorflow.private_api import get_build_shapes, is_keras
from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError, NotFiniteError
from tfrobust.core.model import InputLayout, Model, ModelInfo, ModelSpec
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.data.class_names import normalize_class_name, resolve_class_names
from tfrobust.data.dataset import ImageDataset
from tfrobust.metrics.chance import compute_kappa
from tfrobust.metrics.predictions import Predictions
from tfrobust.models.class_mapping import list_class_mappings
from tfrobust.models.loading import load_model, open_for_dataset, prefix_errors_with, resolve_preprocessing
from tfrobust.models.predict import predict
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.training.splits import relabel_dataset

_REFERENCE_IMAGE_COUNT = 4
_EVALUATION_IMAGE_COUNT = 48
_MIN_KAPPA = 0.3
_MAX_RELATIVE_NLL = 1.5  # Relative to ln K, the negative log-likelihood of a newly initialized output layer.


@dataclasses.dataclass(frozen=True, eq=False)
class BaseModel:
    """A model to fine-tune, and its relation to the training data.

    Attributes:
        model: The Keras 3 or Keras 2 model. It is never modified.
        backend: `model`, opened for inference.
        info: The model's stored and embedded metadata.
        preprocessing: The fully resolved preprocessing.
        dataset: The training split, resized to the model's input and labeled with the trained model's output indices.
        has_same_classes: Whether the dataset has the model's classes, so that the output layer is reused.
        is_above_chance: Whether the model classifies the dataset clearly better than chance.
        output_indices: For each class of the trained model, its output index in the base model, or −1 if it has none.
        reference_images: A few preprocessed images, with which copies of the model are verified.
        reference_scores: The model's class scores for `reference_images`.
    """

    model: Any
    backend: Model
    info: ModelInfo
    preprocessing: Preprocessing
    dataset: ImageDataset
    has_same_classes: bool
    is_above_chance: bool
    output_indices: np.ndarray
    reference_images: np.ndarray
    reference_scores: np.ndarray

    @property
    def layout(self) -> InputLayout:
        """The layout of the model's input."""
        assert self.info.layout is not None
        return self.info.layout

    @property
    def input_name(self) -> str:
        """The name of the model's input."""
        inputs = getattr(self.model, "inputs", None)
        return inputs[0].name.split(":")[0].replace("/", "_") if inputs else "images"

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """The input shape in the model's layout, without the batch axis. Dynamic dimensions are None."""
        inputs = getattr(self.model, "inputs", None) or ()
        shapes = [tuple(tensor.shape) for tensor in inputs] or get_build_shapes(self.model)
        return shapes[0][1:] if shapes else self.layout.dimensions

    def predict_classes(self, dataset: ImageDataset) -> np.ndarray | None:
        """Returns the predicted output indices `[N]` for `dataset`.

        The result is None if the model has none of the trained model's classes, or if an output is not finite.
        """
        if (self.output_indices < 0).all():
            return None
        model = PreprocessedModel(self.backend, self.preprocessing)
        try:
            return model.head.compute_class_scores(predict(model, dataset).logits, np).argmax(axis=1)
        except NotFiniteError:
            return None
        finally:
            self.backend.release()


def make_model_spec(config: TrainConfig) -> ModelSpec:
    """Returns the `ModelSpec` of `config.model`."""
    return ModelSpec(
        source=config.model,
        name=getattr(config.model, "name", "the model"),
        preprocessing=config.preprocessing,
        class_names=config.classes,
        data_format=config.data_format,
        output=config.output,
        imports=config.imports,
        trust_model=config.trust_model,
    )


def _has_class_mapping(spec: ModelSpec, info: ModelInfo, dataset: ImageDataset) -> bool:
    """Returns whether every class of `dataset` can be mapped to an output of the model."""
    try:
        list_class_mappings(spec.class_names, info.class_names, info.class_count, dataset)
    except InputError:
        return False
    return True


def _match_class_names(model_class_names: tuple[str, ...], dataset: ImageDataset) -> np.ndarray:
    """Returns the index in `model_class_names` of each class of `dataset`, or −1 for a class that it lacks."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(model_class_names)}
    indices = [index_by_name.get(normalize_class_name(name), -1) for name in dataset.class_names]
    return np.array(indices + [-1] * (dataset.class_count - len(indices)))


def _resolve_unvalidated_preprocessing(spec: ModelSpec, info: ModelInfo, dataset: ImageDataset) -> Preprocessing:
    """Resolves the preprocessing for a `dataset` with new classes, on which accuracy cannot validate it."""
    preprocessing = resolve_preprocessing(spec, info, dataset)
    if preprocessing.range is None:
        raise InputError(
            f"The model does not store its pixel range, and {dataset.name} has integer images. The dataset's classes "
            "differ from the model's, so the range cannot be inferred from accuracy.\nPass the range that the model "
            "was trained with, such as --input_range=0:1, --input_range=0:255 or --input_range=-1:1."
        )
    return preprocessing


def _compute_kappa_and_nll(model: PreprocessedModel, dataset: ImageDataset) -> tuple[float, float]:
    """Returns Cohen's κ and the mean negative log-likelihood of `model` on a sample of `dataset`."""
    sample = model.align_dataset(dataset).sample(_EVALUATION_IMAGE_COUNT, seed=0)
    predictions = Predictions.from_logits(model.head, predict(model, sample).logits, sample.y_true)
    return compute_kappa(predictions.y_true, predictions.y_pred), float(predictions.nll.mean())


def _match_to_dataset(
    spec: ModelSpec, keras_model: Any, backend: Model, dataset: ImageDataset, *, trust_inputs: bool
) -> BaseModel:
    """Resolves the classes and the preprocessing of `keras_model`, which is open as `backend`, against `dataset`."""
    info = backend.info
    specified_class_count = len(resolve_class_names(spec.class_names, info.class_count))
    if specified_class_count not in (0, info.class_count):  # `--classes` can only name the trained model's classes.
        dataset = relabel_dataset(dataset, spec.class_names)
        spec = dataclasses.replace(spec, class_names=())
    model_class_names = resolve_class_names(spec.class_names, info.class_count) or info.class_names
    has_class_mapping = _has_class_mapping(spec, info, dataset)
    has_same_classes = has_class_mapping and dataset.class_count == info.class_count
    is_above_chance = False
    output_indices = _match_class_names(model_class_names, dataset)
    if has_same_classes or (has_class_mapping and (output_indices >= 0).all()):
        model = load_model(spec, dataset, backend=backend, trust_inputs=trust_inputs)
        preprocessing = model.preprocessing
        if has_same_classes:
            kappa, nll = _compute_kappa_and_nll(model, dataset)
            is_above_chance = kappa >= _MIN_KAPPA
            # Without class names, only the predictions can reveal an equal number of different classes.
            has_same_classes = (
                bool(model_class_names) or is_above_chance or nll <= _MAX_RELATIVE_NLL * math.log(info.class_count)
            )
        if has_same_classes:
            dataset = model.align_dataset(dataset)
            output_indices = np.arange(info.class_count)
    else:
        preprocessing = _resolve_unvalidated_preprocessing(spec, info, dataset)
    dataset = dataset.with_geometry(preprocessing.to_geometry(info.shape))
    reference_images = preprocessing.normalize(dataset.sample(_REFERENCE_IMAGE_COUNT, seed=0).read())
    return BaseModel(
        keras_model,
        backend,
        info,
        preprocessing,
        dataset,
        has_same_classes,
        is_above_chance,
        output_indices,
        reference_images,
        backend.compute_class_scores(reference_images),
    )


def load_base_model(config: TrainConfig, dataset: ImageDataset) -> BaseModel:
    """Loads `config.model` and matches it to the training split `dataset`.

    The preprocessing is validated if the model has all classes of `dataset`, unless `config.trust_inputs` is set.

    Raises:
        InputError: If the model is not a Keras model, or its preprocessing or classes cannot be resolved.
    """
    spec = make_model_spec(config)
    dataset.y_true  # noqa: B018 (raises for unlabeled data, before errors get the model's name as a prefix)
    with prefix_errors_with(spec):
        backend = open_for_dataset(spec, dataset)
        keras_model = None
        if not str(spec.path).lower().endswith((".tflite", ".onnx")):
            keras_model = load_tensorflow_model(spec.source, spec.imports, spec.trust_model).model
        if not is_keras(keras_model):
            raise InputError(
                "Only a Keras model can be trained, but this model has no Keras layers. "
                "Pass the .keras or .h5 file that it was exported from."
            )
        base_model = _match_to_dataset(spec, keras_model, backend, dataset, trust_inputs=config.trust_inputs)
    backend.release()
    return base_model
