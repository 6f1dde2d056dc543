from typing import NamedTuple

import numpy as np
import pytest

from tests import kit
from tests.backends.models import IMAGES


class ReferenceOutputs(NamedTuple):
    """Outputs for `IMAGES`. `gradient` is that of logit 0 minus logit 1 with respect to the images."""

    logits: np.ndarray
    features: np.ndarray
    gradient: np.ndarray


@pytest.fixture(scope="session")
def trained_model(keras_model_path):
    """The Keras model in the file `keras_model_path`. Tests must not modify it."""
    import keras

    return keras.models.load_model(keras_model_path, compile=False)


@pytest.fixture
def build_clone(trained_model):
    """A function that builds a model with the weights of `trained_model`. It takes `build_small_cnn`'s arguments."""
    import keras

    def build(library=keras, *args, **options):
        model = kit.build_small_cnn(library, *args, **options)
        model.set_weights(trained_model.get_weights())
        return model

    return build


@pytest.fixture(scope="session")
def reference_outputs(trained_model):
    """The `ReferenceOutputs` of `trained_model`, computed by calling its Keras layers directly."""
    import tensorflow as tf

    images = tf.constant(IMAGES)
    with tf.GradientTape() as tape:
        tape.watch(images)
        features = images
        for layer in trained_model.layers[:4]:
            features = layer(features)
        logits = features @ trained_model.layers[-1].kernel + trained_model.layers[-1].bias
        margin = logits[:, 0] - logits[:, 1]
    return ReferenceOutputs(logits.numpy(), features.numpy(), tape.gradient(margin, images).numpy())
