"""The model that `train` returns, and the clone of it that the training loop updates."""

import contextlib
import dataclasses
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.private_api import get_seed_generators, list_layers
from tfrobust.config.train import TrainConfig
from tfrobust.core.model import InputLayout
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.training.model_building.cloning import clone_with_weights

_PROBABILITY_EPSILON = 1e-7


@dataclasses.dataclass(frozen=True)
class ModelSpecification:
    """A model with its initial weights, and the information that training it requires.

    Attributes:
        model: The float32 Functional model that `train` returns.
        preprocessing: Converts images in [0, 1] to the model's pixel range.
        head_layer_names: The layers of the classifier head, in order. The last one outputs the logits.
        new_layer_names: The layers of the classifier head that are trained from their initialization.
        output_activation: Without `head_layer_names`, the activation to invert to obtain logits.
        layout: The input layout. None means `[N,H,W,C]`.
    """

    model: keras.Model
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    head_layer_names: tuple[str, ...] = ()
    new_layer_names: tuple[str, ...] = ()
    output_activation: str = "linear"
    layout: InputLayout | None = None

    def prepare_inputs(self, images: tf.Tensor) -> tf.Tensor:
        """Converts `images` `[N,H,W,C]` in [0, 1] to the model's pixel range and input layout."""
        inputs = self.preprocessing.normalize(images)
        return self.layout.convert(inputs, tf) if self.layout else inputs


def extract_backbone(model: keras.Model, head_layer_names: tuple[str, ...]) -> keras.Model:
    """Returns a model of the layers of `model` that precede `head_layer_names`. It shares their weights."""
    features = model.get_layer(head_layer_names[0]).input
    return keras.Model(model.inputs[0], keras.layers.Identity()(features) if features is model.inputs[0] else features)


def _invert_activation(activation_name: str, outputs: tf.Tensor) -> tf.Tensor:
    """Returns the logits of softmax or sigmoid `outputs`. Outputs of other activations are logits already."""
    if activation_name not in ("softmax", "sigmoid"):
        return outputs
    log_probabilities = tf.math.log(outputs + _PROBABILITY_EPSILON)
    if activation_name == "softmax":
        return log_probabilities
    return log_probabilities - tf.math.log(1 - outputs + _PROBABILITY_EPSILON)


class TrainingModel:
    """A clone of `specification.model`, created in the current distribution scope.

    Attributes:
        model: The entire model, which callbacks receive.
        trainable_submodel: The layers that are updated: all up to the logits, or with `--freeze` the classifier head.
        backbone: With `--freeze`, the frozen layers, from preprocessed images to features `[N,D]`. Otherwise None.
    """

    def __init__(self, specification: ModelSpecification, config: TrainConfig) -> None:
        self.model = clone_with_weights(specification.model)
        self.trainable_submodel = self.model
        self.backbone: keras.Model | None = None
        self._specification = specification
        self._config = config
        if config.model is not None:  # A base model's random layers are unseeded, or seeded independently of `config`.
            rng = np.random.default_rng([config.seed, 4])
            for layer in list_layers(self.model):
                for seed_generator in get_seed_generators(layer):
                    seed_generator.state.assign([rng.integers(2**30), 0])
        head_layers = [self.model.get_layer(name) for name in specification.head_layer_names]
        if config.freeze:
            self.backbone = extract_backbone(self.model, specification.head_layer_names)
            self.backbone.trainable = False
            features = keras.Input(head_layers[0].input.shape[1:])
            tensor = features
            for layer in head_layers:
                layer.trainable = True
                tensor = layer(tensor)
            self.trainable_submodel = keras.Model(features, tensor)
        elif head_layers and head_layers[-1].output is not self.model.outputs[0]:
            self.trainable_submodel = keras.Model(self.model.inputs[0], head_layers[-1].output)

    def compute_logits(self, inputs: tf.Tensor, *, training: bool) -> tf.Tensor:
        """Returns the logits `[N,K]` of `inputs`: images `[N,H,W,C]` in [0, 1], or backbone features `[N,D]`."""
        if inputs.shape.rank == 4:
            inputs = self._specification.prepare_inputs(inputs)
            if self.backbone is not None:
                inputs = self.backbone(inputs, training=False)
        outputs = self.trainable_submodel(inputs, training=training)
        if outputs.shape.rank > 2:
            outputs = tf.reshape(outputs, [-1, outputs.shape[1:].num_elements()])
        outputs = tf.cast(outputs, tf.float32) if outputs.dtype == tf.float16 else outputs
        logits = _invert_activation(self._specification.output_activation, outputs)
        return tf.pad(logits, [[0, 0], [1, 0]]) if logits.shape[-1] == 1 else logits  # A single logit scores class 1.

    @contextlib.contextmanager
    def configure_for_tracing(self, total_step_count: int) -> Iterator[None]:
        """Temporarily sets the layers' precision and batch normalization momentum, to trace a training step.

        The momentum is limited so that the moving averages span at most 1/20 of `total_step_count`. At Keras's default
        momentum, a short run would end with the statistics of its initial weights. Both settings are restored on exit,
        so callbacks save the model with its original configuration.

        With float16, whose largest value is 65,504, the layer that outputs the logits stays in float32.
        """
        layers = [layer for layer in list_layers(self.model) if not isinstance(layer, keras.Model)]
        batch_norm_layers = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
        original_momentums = [layer.momentum for layer in batch_norm_layers]
        is_mixed = self._config.precision != "float32"
        mixed_precision_layers = [layer for layer in layers if is_mixed and layer.dtype_policy.name == "float32"]
        if self._config.precision == "mixed_float16":
            output_layer = self.trainable_submodel.layers[-1]
            mixed_precision_layers = [layer for layer in mixed_precision_layers if layer is not output_layer]
        try:
            for layer in mixed_precision_layers:
                layer.dtype_policy = self._config.precision
            for layer in batch_norm_layers:
                layer.momentum = min(layer.momentum, max(0.5, 1 - 20 / total_step_count))
            yield
        finally:
            for layer in mixed_precision_layers:
                layer.dtype_policy = "float32"
            for layer, momentum in zip(batch_norm_layers, original_momentums, strict=True):
                layer.momentum = momentum
