"""Data, models and plain TensorFlow calls shared by the export tests."""

import keras
import numpy as np
import tensorflow as tf

from tests import kit

IMAGES, LABELS = kit.load_digits(count=2000)
CLASS_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "九"]


def load_signatures(directory):
    """Returns a function that calls a signature of the SavedModel in `directory`, and returns NumPy arrays."""
    model = tf.saved_model.load(str(directory))

    def serve(inputs, signature="serving_default"):
        return {
            name: tensor.numpy() for name, tensor in model.signatures[signature](images=tf.constant(inputs)).items()
        }

    return serve


def build_linear_model(x=IMAGES[1000:], y=LABELS[1000:], class_count=10, **options):
    """Returns a least-squares classifier with no hidden layer."""
    model = keras.Sequential(
        [keras.Input((28, 28, 1), **options), keras.layers.Flatten(), keras.layers.Dense(class_count)]
    )
    weights = np.linalg.lstsq(x.reshape(len(x), -1), 9 * np.eye(class_count)[y], rcond=0.02)[0]
    model.set_weights([weights, np.zeros(class_count)])
    return model
