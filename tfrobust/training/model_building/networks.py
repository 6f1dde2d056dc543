"""Builds the built-in networks, and the layers that are added to a base model."""

from typing import Any

import keras
import numpy as np

from tfrobust import layers
from tfrobust.config.train import TrainConfig
from tfrobust.config.training_choices import LAYER_FAMILIES, NETWORKS, Conv, Dense, Pool
from tfrobust.core.errors import InputError
from tfrobust.core.heads import HEADS, UNIT_INPUT_NAME, get_head_layer_name
from tfrobust.core.preprocessing import Shape, format_shape

_KERNEL_SIZE = 3


class LayerFactory:
    """Creates float32 layers whose initial weights depend only on `config.seed` and on the order of creation."""

    def __init__(self, config: TrainConfig, train_size: int) -> None:
        self._config = config
        self._train_size = train_size
        self._rng = np.random.default_rng([config.seed, 1])

    def _generate_seed(self) -> int:
        return int(self._rng.integers(2**30))

    def create_weighted_layer(
        self, variational_class_name: str | None, keras_class: Any, *args: Any, **kwargs: Any
    ) -> keras.Layer:
        """Creates a dense or convolutional layer, by default with He initialization and ReLU.

        Args:
            variational_class_name: Name of a class in `tfrobust.layers`, or None to use `keras_class`.
            keras_class: The standard Keras layer class.
            *args: Positional arguments of the layer.
            **kwargs: Keyword arguments of the layer.
        """
        initializer = keras.initializers.HeNormal(self._generate_seed())
        kwargs = {"activation": "relu", "kernel_initializer": initializer, **kwargs}
        if variational_class_name is None:
            return keras_class(*args, dtype="float32", **kwargs)
        kwargs |= {"train_size": self._train_size, "kl_weight": self._config.kl_weight, "seed": self._generate_seed()}
        return getattr(layers, variational_class_name)(*args, dtype="float32", **kwargs)

    def create_dropout(self, name: str) -> keras.Layer:
        """Creates a dropout layer called `name`, with the rate `config.dropout`."""
        return keras.layers.Dropout(self._config.dropout, seed=self._generate_seed(), name=name, dtype="float32")

    def create_logits_layer(self, head_name: str, class_count: int, feature_count: int) -> keras.Layer:
        """Creates and builds the dense layer from `feature_count` features to the logits of the head `head_name`.

        Its initial kernel is small, so all `class_count` classes start with nearly equal scores.
        """
        layer = self.create_weighted_layer(
            LAYER_FAMILIES[self._config.layers].last,
            keras.layers.Dense,
            class_count + HEADS[head_name].extra_logit_count,
            activation=None,
            kernel_initializer=keras.initializers.VarianceScaling(0.01, seed=self._generate_seed()),
            name=get_head_layer_name(head_name),
        )
        layer.build((None, feature_count))
        # Each sigmoid starts at the uniform class prior, and ReLU evidence starts where its gradient is nonzero.
        initial_bias = {"sigmoid": -np.log(max(class_count - 1, 1)), "evidential_relu": 1.0}.get(head_name, 0.0)
        layer.bias.assign_add(initial_bias * np.ones(layer.units))
        return layer


def _flatten_features(tensor: keras.KerasTensor) -> keras.KerasTensor:
    return tensor if len(tensor.shape) == 2 else keras.layers.Flatten(name="flatten", dtype="float32")(tensor)


def build_network(
    config: TrainConfig, head_name: str, image_shape: Shape, class_count: int, train_size: int
) -> keras.Model:
    """Builds `config.network` as a float32 model from images in [0, 1] to logits.

    With `--layers=plain`, the model loads in Keras without tfrobust.

    Args:
        config: The resolved configuration.
        head_name: Key of the model's head in `HEADS`.
        image_shape: Height, width and number of channels of the input.
        class_count: Number of classes.
        train_size: Number of training images, by which variational layers divide their KL terms.

    Raises:
        InputError: If `image_shape` is too small for the network's unpadded convolutions.
    """
    layer_factory = LayerFactory(config, train_size)
    family = LAYER_FAMILIES[config.layers]
    layer_specs = NETWORKS[str(config.network)]
    last_hidden_index = max(index for index, spec in enumerate(layer_specs) if not isinstance(spec, Pool))
    images = keras.Input(image_shape, name=UNIT_INPUT_NAME)
    x = images
    for index, spec in enumerate(layer_specs):
        size = (config.width if index == last_hidden_index else None) or spec[0]
        ordinal = sum(type(other) is type(spec) for other in layer_specs[: index + 1])
        name = f"{type(spec).__name__.lower()}{ordinal}"
        match spec:
            case Conv(padding=padding):
                if padding == "valid" and min(x.shape[1:3]) < _KERNEL_SIZE:
                    raise InputError(
                        f"Images of {format_shape(image_shape)} are too small for --network={config.network}. "
                        "Pass --network=mlp, or a larger --image_size."
                    )
                convolution = layer_factory.create_weighted_layer(
                    family.conv, keras.layers.Conv2D, size, _KERNEL_SIZE, padding=padding, name=name
                )
                x = convolution(x)
            case Pool():
                x = keras.layers.MaxPooling2D(size, 2, "same", name=name, dtype="float32")(x)
            case Dense():
                dense = layer_factory.create_weighted_layer(family.dense, keras.layers.Dense, size, name=name)
                x = dense(_flatten_features(x))
    x = _flatten_features(x)
    if config.dropout:
        x = layer_factory.create_dropout("dropout")(x)
    logits = layer_factory.create_logits_layer(head_name, class_count, x.shape[-1])(x)
    return keras.Model(images, logits, name=config.network)
