import pickle

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests import kit
from tests.backends.models import IMAGES, assert_close, compute_gradient, open_test_model
from tfrobust.backends.dispatch import DataInfo


def test_model_pickles_after_use_and_works_after_release(trained_model, reference_outputs):
    model = open_test_model(trained_model)
    compute_gradient(model)
    copy = pickle.loads(pickle.dumps(model))
    model.release()
    for instance in (model, copy):
        assert_close(instance.compute_class_scores(IMAGES), reference_outputs.logits)
    assert copy.info == model.info


def test_model_is_unaffected_by_later_weight_updates(build_clone, reference_outputs):
    keras_model = build_clone()
    model = open_test_model(keras_model)
    keras_model.set_weights([weight * 2 for weight in keras_model.get_weights()])
    assert_close(model.compute_class_scores(IMAGES), reference_outputs.logits)


def test_graph_outputs_accept_dynamic_and_empty_batches(trained_model, reference_outputs):
    model = open_test_model(trained_model)
    serve = tf.function(model.build_graph_outputs, autograph=False).get_concrete_function(
        tf.TensorSpec([None, 28, 28, 1])
    )
    assert_close(serve(IMAGES)["logits"][0], reference_outputs.logits)
    shapes = {name: tuple(tensor.shape) for name, tensor in serve(IMAGES[:0]).items()}
    assert shapes == {"logits": (1, 0, 10), "plain_logits": (0, 10), "features": (0, 32)}


def test_shared_large_weights_preserve_scores_and_gradient():
    model = keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(400, "relu"), layers.Dense(3)])
    images = tf.constant(IMAGES)
    with tf.GradientTape() as tape:
        tape.watch(images)
        margin = model(images) @ [[1.0], [-1.0], [0.0]]
    opened_model = open_test_model(model)
    assert_close(opened_model.compute_class_scores(IMAGES), model(IMAGES))
    assert_close(compute_gradient(opened_model), tape.gradient(margin, images))


def test_batch_sizes_depend_on_activation_sizes():
    def build_network(filters, depth):
        hidden = [layers.Conv2D(filters, 1, activation="relu") for _ in range(depth)]
        model = keras.Sequential([keras.Input((128, 128, 3)), *hidden, layers.GlobalAveragePooling2D()])
        return open_test_model(model, DataInfo(None, 3), head="softmax").network

    # An activation with 64 filters takes 4 MiB of the 64 MiB budget of a batch.
    narrow = build_network(8, 1)
    wide = build_network(64, 1)
    deep = build_network(64, 40)
    assert narrow.batch_size == 128
    assert wide.batch_size == 16
    assert deep.batch_size == 16
    assert deep.gradient_batch_size <= 4
    assert wide.gradient_batch_size > 4


def test_batch_size_with_dynamic_activation_shapes():
    def expand_channels(x):
        return tf.reshape(tf.tensordot(x, tf.ones([1, 512]), 1), tf.concat([tf.shape(x)[:1], [-1, 512]], 0))

    model_layers = [
        layers.Lambda(expand_channels, output_shape=(784, 512)),
        layers.GlobalAveragePooling1D(),
        layers.Dense(2),
    ]
    model = open_test_model(keras.Sequential([keras.Input((28, 28, 1)), *model_layers]))
    assert model.info.batch_size == 32  # 1.5 MiB per image.


def test_backbone_with_swish_and_batch_normalization():
    keras.utils.set_random_seed(0)
    x = images = keras.Input((16, 16, 3))
    for _ in range(2):
        x = layers.Activation("swish")(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
        x = x * layers.Conv2D(8, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Activation("swish", name="top")(layers.BatchNormalization()(layers.Conv2D(8, 1)(x)))
    pooled = layers.GlobalAveragePooling2D()(x)
    model = keras.Model(images, layers.Dense(2)(layers.Dropout(0.2)(pooled)))
    photos = tf.constant(np.resize(kit.load_clothes(6), (6, 16, 16, 3)))
    with tf.GradientTape() as tape:
        tape.watch(photos)
        margin = model(photos) @ [[1.0], [-1.0]]
    opened_model = open_test_model(model)
    assert_close(opened_model.forward(photos.numpy())[1], keras.Model(images, pooled)(photos))
    assert_close(compute_gradient(opened_model, photos.numpy()), tape.gradient(margin, photos))
    assert opened_model.info.features.name == "top"
