"""Loads a model for any command: opens it, resolves its preprocessing and classes, and validates them on a dataset.

Each choice is user-specified, or else stored or embedded in the model, or else a default.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from tfrobust.backends.dispatch import DataInfo, open_model
from tfrobust.core.errors import InputError, OutOfMemoryError
from tfrobust.core.heads import HEADS
from tfrobust.core.model import Model, ModelInfo, ModelSpec
from tfrobust.core.preprocessing import Preprocessing, Shape, format_shape
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.batch_dependence import require_batch_independence
from tfrobust.models.class_mapping import list_class_mappings
from tfrobust.models.class_order_validation import require_class_order, select_class_mapping
from tfrobust.models.description import describe_inputs, list_preprocessing_notes
from tfrobust.models.preprocessed import ModelExecutionError, PreprocessedModel
from tfrobust.models.preprocessing_evaluator import PreprocessingEvaluator
from tfrobust.models.preprocessing_validation import (
    create_unknown_range_error,
    list_candidate_geometries,
    require_color_layout,
    require_preprocessing,
)
from tfrobust.models.specs import get_specified_preprocessing

_SAMPLE_IMAGE_COUNT = 8


def load_model(
    spec: ModelSpec,
    dataset: ImageDataset,
    *,
    trust_inputs: bool = False,
    backend: Model | None = None,
    on_open: Callable[[Model], None] | None = None,
    allow_failure: bool = False,
) -> PreprocessedModel:
    """Opens the model of `spec`, resolves its preprocessing and class mapping, and validates both on `dataset`.

    Args:
        spec: The model and its user-specified options.
        dataset: Labeled images.
        trust_inputs: Whether to skip the validation.
        backend: The result of `open_for_dataset`, if the caller has opened the model already.
        on_open: Called with the opened model before it runs on `dataset`. It can raise an error to reject it.
        allow_failure: Whether an execution error or a lack of memory during the validation is stored in the result's
            `failure` instead of raised.

    Returns:
        A model that takes images with pixels from 0 to 1.

    Raises:
        InputError: The model cannot be opened or does not match `dataset`. The message starts with its path or name.
    """
    with prefix_errors_with(spec):
        if backend is None:
            backend = open_for_dataset(spec, dataset)
        if on_open:
            on_open(backend)
        model = resolve_model(spec, backend, dataset, trust_inputs=trust_inputs)
        try:
            if not trust_inputs:
                validate_inputs(model, dataset)
        except (ModelExecutionError, OutOfMemoryError) as error:
            if not allow_failure:
                raise
            return dataclasses.replace(model, failure=error.message)
    return model


def open_for_dataset(spec: ModelSpec, dataset: ImageDataset) -> Model:
    """Opens the model of `spec`, unless its source is a `Model`. Undefined input dimensions come from `dataset`."""
    if isinstance(getattr(spec.source, "info", None), ModelInfo):
        return spec.source
    stored_shape = dataset.stored_shape

    def read_sample(shape: Shape) -> np.ndarray:
        return dataset.sample(_SAMPLE_IMAGE_COUNT, seed=0).with_geometry(spec.preprocessing.to_geometry(shape)).read()

    return open_model(spec, DataInfo(stored_shape[:2] if stored_shape else None, dataset.channels, read_sample))


def resolve_preprocessing(spec: ModelSpec, info: ModelInfo, dataset: ImageDataset) -> Preprocessing:
    """Merges the preprocessing of `spec`, that of the model `info`, and the defaults, in that order of precedence.

    Float images default to their stored pixel range. Integer images do not indicate what a model expects, so for them
    the result's `range` can be None.

    Raises:
        InputError: The model's input shape conflicts with `--image_size`, with the normalization constants, or with
            arrays in `dataset` that no option allows resizing.
    """
    preprocessing = get_specified_preprocessing(spec, info).with_defaults(info.preprocessing)
    stored_shape = dataset.stored_shape
    input_size = info.shape[:2]
    if preprocessing.size not in (None, input_size) and spec.preprocessing.size:
        raise InputError(
            f"--image_size is {format_shape(preprocessing.size or ())}, but the model only takes "
            f"{format_shape(input_size)}. Omit it."
        )
    can_resize = dataset.is_resizable or preprocessing.resize or preprocessing.fit or spec.preprocessing.size
    if stored_shape != info.shape and not can_resize:
        raise InputError(
            f"The model takes images of {format_shape(info.shape)}, but {dataset.name} has "
            f"{format_shape(stored_shape or ())}. Pass images of that shape, or an interpolation method, such as "
            "--resize=bilinear."
        )
    geometry = preprocessing.to_geometry(info.shape)
    preprocessing = dataclasses.replace(
        preprocessing,
        size=input_size,
        resize=geometry.resize,
        fit=geometry.fit,
        data_format=info.layout.data_format if info.layout else None,
    )
    preprocessing.compute_scale_and_offset(info.shape[2])  # Validates the lengths of `mean` and `std`.
    return preprocessing if preprocessing.range else dataclasses.replace(preprocessing, range=dataset.stored_range)


def resolve_model(
    spec: ModelSpec, backend: Model, dataset: ImageDataset, *, trust_inputs: bool = False
) -> PreprocessedModel:
    """Resolves the preprocessing and class mapping of `backend`, and tests that it is independent of its batch."""
    info = backend.info
    preprocessing = resolve_preprocessing(spec, info, dataset)
    dataset.register_sizes(list_candidate_geometries(preprocessing.to_geometry(info.shape)))
    mappings = list_class_mappings(spec.class_names, info.class_names, info.class_count, dataset)
    model = PreprocessedModel(backend, preprocessing, mappings[0])
    if preprocessing.range is None:
        raise create_unknown_range_error(PreprocessingEvaluator(backend, model.align_dataset(dataset)), preprocessing)
    notes = require_batch_independence(model, dataset)
    mapping = mappings[0]
    if len(mappings) > 1:
        evaluator = PreprocessingEvaluator(backend, dataset)
        logits = evaluator.compute_logits(preprocessing, len(evaluator.dataset))
        y_pred = HEADS[info.head].compute_class_scores(logits, np).argmax(axis=1)
        mapping = select_class_mapping(mappings, evaluator.dataset, info.class_count, y_pred, trust_inputs=trust_inputs)
    return dataclasses.replace(
        model,
        class_mapping=mapping,
        description=describe_inputs(spec, info, preprocessing, mapping, dataset),
        notes=(*list_preprocessing_notes(spec, info), *notes),
    )


def validate_inputs(model: PreprocessedModel, dataset: ImageDataset) -> None:
    """Raises `InputMismatchError` if another preprocessing or class order is much better on a sample of `dataset`.

    With many classes the sample is too small to detect that two are swapped, so callers also apply
    `require_class_order` to the predictions for all images.
    """
    evaluator = PreprocessingEvaluator(model.backend, model.align_dataset(dataset))
    require_color_layout(evaluator, model.preprocessing)
    predictions = evaluator.evaluate(model.preprocessing, evaluator.sample_sizes[0]).predictions
    require_class_order(model.class_mapping, model.info.class_count, predictions.y_true, predictions.y_pred)
    require_preprocessing(evaluator, model.preprocessing)


@contextlib.contextmanager
def prefix_errors_with(spec: ModelSpec) -> Iterator[None]:
    """Prefixes the message of an `InputError` with the path or name in `spec`, unless it starts with that already."""
    prefix = spec.path or spec.name
    try:
        yield
    except InputError as error:
        if error.message.startswith(prefix):
            raise
        raise type(error)(f"{prefix}: {error.message}") from error
