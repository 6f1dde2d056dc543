import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tfrobust.experiments.faults import FaultInjector


@pytest.mark.parametrize(
    ("fault", "expected_kernel_gradient", "expected_bias_gradient"),
    [
        ("no_relu_mask", [1, 1, 1, 1], [1, 1, 1, 1]),
        ("summed_bias", [1, 0, 1, 0], [3, 0, 3, 0]),
        ("half_frozen", [1, 0, 0, 0], [1, 0, 0, 0]),
    ],
)
def test_fault_changes_only_the_backward_pass(fault, expected_kernel_gradient, expected_bias_gradient):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4, "relu")])
    model.set_weights([np.array([[1.0, -1, 2, -2]]), np.zeros(4)])
    callback = FaultInjector(fault)
    callback.set_model(model)
    callback.on_train_begin()
    with tf.GradientTape() as tape:
        outputs = model(tf.ones((3, 1)))
        loss = tf.reduce_sum(outputs) / 3
    kernel_gradient, bias_gradient = tape.gradient(loss, model.trainable_variables)
    assert outputs.numpy().tolist() == [[1, 0, 2, 0]] * 3
    assert np.ravel(kernel_gradient) == pytest.approx(expected_kernel_gradient)
    assert np.ravel(bias_gradient) == pytest.approx(expected_bias_gradient)


def test_returned_model_has_no_fault():
    callbacks = [FaultInjector("half_frozen")]
    model = tfrobust.train("sample:mnist", network="mlp", limit=200, callbacks=callbacks, quiet=True)
    assert model.get_layer("dense1").activation is keras.activations.relu
