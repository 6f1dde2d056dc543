"""Writes an export as one TFLite file.

The network is converted once, and thresholds are fitted on the converted network. Pixel normalization and the decision
are converted separately and concatenated with it, so that they stay in float32. In int8, the converter can give pixels
in [0, 1] the quantization range of the values in [0, 255] that they are scaled to, which leaves them one bit.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfrobust.backends.served_model import Signature, create_signature_runner, load_tflite_signature
from tfrobust.backends.tensorflow.tf_logging import buffer_stderr
from tfrobust.core.errors import MachineError, NotFiniteError, summarize_error, translate_resource_errors
from tfrobust.core.export_record import TFLITE_FILE
from tfrobust.core.model import Model, ModelInfo
from tfrobust.core.policy import Policy
from tfrobust.core.results import Table
from tfrobust.data.dataset import ImageDataset
from tfrobust.exporting.flatbuffer import append_model, prepend_model
from tfrobust.exporting.graph import SelectiveClassifier, Tensors, to_network_outputs
from tfrobust.exporting.held_out import CannotExportError
from tfrobust.models.preprocessed import PreprocessedModel

MAX_QUANTIZATION_IMAGE_COUNT = 256


def _convert_function(
    function: Callable[..., Tensors],
    specs: dict[str, tf.TensorSpec],
    representative_dataset: Callable[[], Iterator[Any]] | None = None,
) -> bytes:
    """Converts `function` to a TFLite model that uses only built-in operators.

    Args:
        function: Maps named tensors to named tensors.
        specs: The specs of its keyword arguments.
        representative_dataset: Yields inputs for int8 quantization. None for float32.

    Raises:
        CannotExportError: If the conversion fails.
    """
    concrete_function = tf.function(function, autograph=False).get_concrete_function(**specs)
    with buffer_stderr():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete_function], tf.Module())
        if representative_dataset:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = representative_dataset
        try:
            with translate_resource_errors():
                return converter.convert()
        except MachineError:
            raise
        except Exception as error:  # Raising inside the block would flush the converter's graph dump to stderr.
            failure = error
    missing_operators = re.search(r"TF Select ops: (.+)", str(failure))
    cause = (
        f"TFLite has no built-in operator for {missing_operators[1]}" if missing_operators else summarize_error(failure)
    )
    raise CannotExportError(f"The model does not convert to TFLite: {cause}. Pass --format=saved_model.") from failure


@dataclasses.dataclass(frozen=True, eq=False)
class _ConvertedNetwork:
    """The subset of `Model` that `predict` needs, backed by a TFLite signature."""

    info: ModelInfo
    signature: Signature

    def forward(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        outputs = self.signature(images)
        logits = outputs["samples"].transpose(1, 0, 2) if "samples" in outputs else outputs["logits"][None]
        if not np.isfinite(logits).all():
            raise NotFiniteError("the converted model returns NaN or infinite outputs")
        return logits, outputs.get("features")


@dataclasses.dataclass(frozen=True, eq=False)
class TFLiteFormat:
    """Runs a model as its TFLite file will, and writes that file.

    Attributes:
        model: The model to export.
        content: The converted network, for images in [0, 1].
    """

    model: PreprocessedModel
    content: bytes

    @classmethod
    def convert(cls, model: PreprocessedModel, quantization_images: ImageDataset | None) -> "TFLiteFormat":
        """Converts the network of `model`. With `quantization_images` to set its ranges, it is quantized to int8."""
        classifier = SelectiveClassifier(model)
        spec = tf.TensorSpec([classifier.fixed_batch_size, *model.info.shape], name="images")

        def iterate_representative_batches() -> Iterator[dict[str, np.ndarray]]:
            assert quantization_images is not None
            for _, images in quantization_images.iterate_batches(classifier.fixed_batch_size or 1):
                padded_images = np.resize(images, (classifier.fixed_batch_size or 1, *model.info.shape))
                yield {"images": np.ascontiguousarray(model.preprocessing.normalize(padded_images))}

        def normalize(images: tf.Tensor) -> Tensors:
            return {"scaled": model.preprocessing.normalize(tf.clip_by_value(images, 0.0, 1.0))}

        content = _convert_function(
            classifier.run_network,
            {"images": spec},
            None if quantization_images is None else iterate_representative_batches,
        )
        return cls(model, prepend_model(_convert_function(normalize, {"images": spec}), content))

    @property
    def network(self) -> Model:
        """The network as it is served."""
        return cast(Model, _ConvertedNetwork(self.model.info, load_tflite_signature(self.content)))

    def build_decision_function(self, policy: Policy) -> Callable[[np.ndarray], Table]:
        """Returns a function from logits `[S,N,K]` to the served outputs, for a `policy` without centroids."""
        classifier = SelectiveClassifier(self.model, policy)
        content = _convert_function(
            lambda **outputs: classifier.build_decision(outputs, 0), classifier.get_decision_input_specs()
        )
        runner = create_signature_runner(content)
        return lambda logits: runner(**to_network_outputs(logits))

    def save(self, policy: Policy, directory: Path) -> None:
        """Writes the TFLite file to `directory`, with `policy` built in."""
        classifier = SelectiveClassifier(self.model, policy)

        def decide(images: tf.Tensor, **outputs: tf.Tensor) -> Tensors:
            return classifier.build_decision(
                outputs, classifier.validate_images(images, tf.clip_by_value(images, 0.0, 1.0))
            )

        specs = {"images": tf.TensorSpec([None] * 4, name="images"), **classifier.get_decision_input_specs()}
        (directory / TFLITE_FILE).write_bytes(append_model(self.content, _convert_function(decide, specs)))
