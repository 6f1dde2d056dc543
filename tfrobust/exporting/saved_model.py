"""Writes an export as a SavedModel, with signatures for float images, uint8 images and encoded files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrobust.backends.model_files import EXPORTED_SAMPLES
from tfrobust.backends.served_model import SIGNATURE
from tfrobust.backends.tensorflow.precision import disable_tf32
from tfrobust.core.model import Model
from tfrobust.core.parsers import Bounds
from tfrobust.core.policy import AbstentionReason, Policy
from tfrobust.core.results import Table
from tfrobust.exporting.decoding import DECODABLE_CHANNEL_COUNTS, decode_files, preprocess_uint8
from tfrobust.exporting.graph import SelectiveClassifier, Tensors, to_network_outputs
from tfrobust.models.preprocessed import PreprocessedModel

_GraphFunction = Callable[[tf.Tensor], Tensors]


def _build_dynamic_batch_network(classifier: SelectiveClassifier) -> _GraphFunction:
    """Returns the network of `classifier` as a function of any number of images in [0, 1].

    The batch is padded to a multiple of a fixed batch size. An empty batch is padded too: many kernels fail on it.
    """
    batch_size = classifier.fixed_batch_size
    shape = classifier.model.info.shape
    network = tf.function(classifier.run_network, [tf.TensorSpec([batch_size, *shape])], autograph=False)
    traced_outputs = network.get_concrete_function().structured_outputs
    specs = {name: tf.TensorSpec.from_tensor(tensor) for name, tensor in traced_outputs.items()}

    def run_network(images: tf.Tensor) -> Tensors:
        image_count = tf.shape(images)[0]
        padded_count = tf.maximum(image_count, 1)
        if batch_size:
            padded_count += -padded_count % batch_size
        images = tf.reshape(tf.pad(images, [[0, padded_count - image_count], [0, 0], [0, 0], [0, 0]]), [-1, *shape])
        images = classifier.model.preprocessing.normalize(images)
        if not batch_size:
            return {name: tensor[:image_count] for name, tensor in network(images).items()}
        outputs = tf.map_fn(network, tf.reshape(images, [-1, batch_size, *shape]), fn_output_signature=specs)
        return {
            name: tf.reshape(tensor, [padded_count, *tensor.shape[2:]])[:image_count]
            for name, tensor in outputs.items()
        }

    return run_network


def _build_signatures(classifier: SelectiveClassifier, data_range: Bounds | None) -> dict[str, Callable[..., Tensors]]:
    """Returns the signatures by name. They all call one function, so that the file stores the weights once."""
    geometry = classifier.model.geometry
    info = classifier.model.info
    image_spec = tf.TensorSpec([None, *geometry.shape], name="images")
    network = _build_dynamic_batch_network(classifier)

    @tf.function(input_signature=[image_spec, tf.TensorSpec([None], tf.int32)], autograph=False)
    def serve(images: tf.Tensor, input_reason: tf.Tensor) -> Tensors:
        outputs = network(images)
        # A model without features gets one all-zero column, since TFLite cannot return an empty tensor.
        features = outputs["features"] if "features" in outputs else tf.zeros_like(outputs["logits"][:, :1])
        return classifier.build_decision(outputs, input_reason) | {"logits": outputs["logits"], "features": features}

    def serve_floats(images: tf.Tensor) -> Tensors:
        # Neither TensorFlow nor TF Serving checks a signature's shape, and Grappler assumes it unless it is erased.
        images = tf.raw_ops.PlaceholderWithDefault(input=images, shape=[None] * 4)
        clipped = tf.clip_by_value(images, 0.0, 1.0)
        resized = tf.ensure_shape(tf.image.resize(clipped, geometry.shape[:2]), image_spec.shape)
        return serve(resized, classifier.validate_images(images, clipped))

    def serve_uint8(images: tf.Tensor) -> Tensors:
        resized, is_in_range = preprocess_uint8(images, geometry, data_range)
        return serve(
            resized, tf.where(is_in_range, int(AbstentionReason.ACCEPTED), int(AbstentionReason.PIXELS_OUT_OF_RANGE))
        )

    def serve_bytes(images: tf.Tensor) -> Tensors:
        decoded, is_readable = decode_files(images, geometry, data_range)
        outputs = serve(
            decoded, tf.where(is_readable, int(AbstentionReason.ACCEPTED), int(AbstentionReason.UNREADABLE_FILE))
        )
        defaults = {name: tf.zeros_like(tensor) for name, tensor in outputs.items()}
        defaults |= {"label": defaults["label"] - 1, "reason": outputs["reason"]}
        return {
            name: tf.raw_ops.Select(condition=is_readable, x=tensor, y=defaults[name])
            for name, tensor in outputs.items()
        }

    functions: dict[str, tuple[_GraphFunction, tf.TensorSpec]] = {
        SIGNATURE: (serve_floats, image_spec),
        "serve_uint8": (serve_uint8, tf.TensorSpec([None] * 4, tf.uint8, name="images")),
    }
    if geometry.shape[2] in DECODABLE_CHANNEL_COUNTS:
        functions["serve_bytes"] = serve_bytes, tf.TensorSpec([None], tf.string, name="images")
    if info.sample_count > 1:
        functions[EXPORTED_SAMPLES] = (lambda images: {"logits": network(images)["samples"]}), image_spec
    return {name: tf.function(function, [spec], autograph=False) for name, (function, spec) in functions.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class SavedModelFormat:
    """Runs a model as its SavedModel will, and writes that SavedModel.

    Attributes:
        model: The model to export.
        data_range: Pixel range of encoded files and uint8 images, if it is not that of their dtype.
    """

    model: PreprocessedModel
    data_range: Bounds | None = None

    @property
    def network(self) -> Model:
        """The network as it is served."""
        return self.model

    def build_decision_function(self, policy: Policy) -> Callable[[np.ndarray], Table]:
        """Returns a function from logits `[S,N,K]` to the served outputs, for a `policy` without centroids."""
        classifier = SelectiveClassifier(self.model, policy)
        decide = tf.function(
            lambda outputs: classifier.build_decision(outputs, 0),
            [classifier.get_decision_input_specs()],
            autograph=False,
        )

        def run_decision(logits: np.ndarray) -> Table:
            with disable_tf32():
                return {name: tensor.numpy() for name, tensor in decide(to_network_outputs(logits)).items()}

        return run_decision

    def save(self, policy: Policy, directory: Path) -> None:
        """Writes the SavedModel to `directory`, with `policy` built in. It runs in plain TensorFlow."""
        signatures = _build_signatures(SelectiveClassifier(self.model, policy), self.data_range)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(tf.Module(), str(directory), signatures, options)
