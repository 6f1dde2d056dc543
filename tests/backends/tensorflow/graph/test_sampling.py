import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import tfrobust
from tests.backends.models import IMAGES, assert_close, get_open_error, open_test_model
from tfrobust.backends.dispatch import DataInfo
from tfrobust.backends.litert import create_interpreter


def build_flipout_model():
    first = tfrobust.layers.FlipoutConv2D(3, 5, strides=3, activation="relu", train_size=1)
    return keras.Sequential(
        [keras.Input((28, 28, 1)), first, layers.Flatten(), tfrobust.layers.FlipoutDense(4, train_size=1)]
    )


@pytest.mark.parametrize("kind", ["dropout", "keras 2 dropout", "flipout"])
def test_sampled_logits_are_batch_independent_and_match_tflite(kind, build_clone):
    keras_model = build_flipout_model() if kind == "flipout" else build_clone(tf_keras if "2" in kind else keras)
    model = open_test_model(keras_model, mc_dropout=kind != "flipout", sample_count=5)
    logits = model.forward(IMAGES)[0]
    assert model.info.sample_count == 5
    assert len(logits) == 5
    assert len(np.unique(logits[:, 0, 0])) == 5
    assert_close(model.forward(IMAGES[::-1])[0][:, ::-1], logits, 1e-5)
    assert_close(model.forward(IMAGES[7:8])[0], logits[:, 7:8], 1e-5)
    assert_close(
        keras.ops.softmax(model.compute_class_scores(IMAGES)),
        keras.ops.softmax(keras_model(IMAGES)) if kind == "flipout" else keras_model(IMAGES),
    )

    serve = tf.function(lambda images: model.build_graph_outputs(images)["logits"], autograph=False)
    concrete = serve.get_concrete_function(tf.TensorSpec([None, 28, 28, 1]))
    assert concrete(IMAGES[:0]).shape == (5, 0, logits.shape[2])
    interpreter = create_interpreter(tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert())
    interpreter.resize_tensor_input(0, IMAGES.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, IMAGES)
    interpreter.invoke()
    tflite_logits = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert_close(tflite_logits, logits)


@pytest.mark.parametrize("width", [20, 3000])
def test_dropout_sample_mean_and_variance(width):
    """The mean of n ones after dropout at rate p has the mean 1 and the variance p / (1 − p) / n."""
    model = keras.Sequential([keras.Input((1, width, 1)), layers.Flatten(), layers.Dropout(0.2), layers.Dense(1)])
    model.set_weights([np.full((width, 1), 1 / width), np.zeros(1)])
    sampled = open_test_model(model, DataInfo((1, width), 1), mc_dropout=True, sample_count=3000)
    draws = sampled.forward(np.ones((1, 1, width, 1)))[0][:, 0, 1]
    assert draws.mean() == pytest.approx(1, abs=0.01)
    assert draws.var() == pytest.approx(0.25 / width, rel=0.15)


def test_flipout_sample_variance_matches_posterior():
    layer = tfrobust.layers.FlipoutDense(2, train_size=1)
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten(), layer])
    layer.spread.assign(np.zeros((16, 2)))
    draws = open_test_model(model, sample_count=3000).forward(np.ones((1, 4, 4, 1)))[0][:, 0]
    assert draws.var(axis=0) == pytest.approx([16 * np.log(2) ** 2] * 2, rel=0.1)


def test_mc_dropout_without_dropout_layer_adds_a_note():
    info = open_test_model(
        keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(2)]), mc_dropout=True
    ).info
    assert info.sample_count == 1
    assert "no dropout layer" in info.notes[0]


def build_training_mode_model(input_layer, hidden_layer):
    """Returns a model that calls the optional `input_layer` and `hidden_layer` with `training=True`."""
    images = keras.Input((28, 28, 1))
    x = input_layer(images, training=True) if input_layer else images
    x = layers.Dense(8, "relu")(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(3)(hidden_layer(x, training=True) if hidden_layer else x))


def test_training_mode_dropout_in_saved_model_is_fixed_or_sampled(tmp_path):
    build_training_mode_model(None, layers.Dropout(0.5)).export(tmp_path, verbose=False)
    model = open_test_model(tmp_path)
    assert "one fixed draw" in model.info.notes[0]
    assert_close(model.compute_class_scores(IMAGES[::-1])[::-1], model.compute_class_scores(IMAGES), 1e-5)
    assert open_test_model(tmp_path, mc_dropout=True).forward(IMAGES)[0].std(axis=0).max() > 0.01


@pytest.mark.parametrize("layer", [layers.RandomFlip, lambda: layers.RandomRotation(0.1)])
def test_training_mode_augmentation_is_rejected(layer, tmp_path):
    build_training_mode_model(layer(), None).export(tmp_path, verbose=False)
    assert "augmentation is active in inference" in get_open_error(tmp_path)


def test_active_augmentation_in_keras2_export_is_rejected(build_clone, tmp_path):
    build_clone(tf_keras, [tf_keras.layers.RandomFlip()]).export(str(tmp_path))
    assert "augmentation is active in inference" in get_open_error(tmp_path)
