import keras
import numpy as np
import pytest
import tf_keras

import tfrobust
from tests.backends.models import IMAGES, assert_close, open_test_model


def build_batch_norm_model(library):
    layers = library.layers
    images = library.Input((28, 28, 1))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, strides=3, name="first")(images)))
    x = layers.ReLU()(layers.BatchNormalization()(layers.DepthwiseConv2D(3, depth_multiplier=2, use_bias=False)(x)))
    shared = layers.Conv2D(4, 1)(x)
    x = layers.ReLU()(layers.Add()([shared, layers.BatchNormalization(scale=False)(shared)]))
    model = library.Model(images, layers.Dense(3)(layers.Flatten()(x)))
    rng = np.random.default_rng(0)
    model.set_weights(
        [weight if weight.ndim > 1 else rng.uniform(0.1, 1, weight.shape) for weight in model.get_weights()]
    )
    return model


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_folding_preserves_outputs_and_skips_tensors_with_two_consumers(library):
    model = build_batch_norm_model(library)
    opened_model = open_test_model(model)
    assert_close(opened_model.compute_class_scores(IMAGES), model(IMAGES), 1e-5)
    operations = [node.op for node in opened_model.network.graph.read().definition.node]
    assert sum(name == "Rsqrt" or name.startswith("FusedBatchNorm") for name in operations) == 1


def test_derived_kernels_are_precomputed():
    sparse = tfrobust.layers.SparseDense(32, train_size=1)
    attention = keras.layers.MultiHeadAttention(8, 80)
    images = keras.Input((28, 28, 1))
    rows = keras.layers.Reshape((28, 28))(images)
    model = keras.Model(images, sparse(keras.layers.Flatten()(attention(rows, rows))))
    opened_model = open_test_model(model)
    assert_close(opened_model.compute_class_scores(IMAGES), model(IMAGES))
    assert "Log" not in [node.op for node in opened_model.network.graph.read().definition.node]


def test_named_layer_is_read_before_normalization():
    model = build_batch_norm_model(keras)
    expected = model.get_layer("first")(IMAGES).numpy().reshape(len(IMAGES), -1)
    assert_close(open_test_model(model, layer="first").forward(IMAGES)[1], expected)
