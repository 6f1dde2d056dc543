"""Data with a rare class that overlaps the common one, and threshold classifiers for it."""

import keras
import numpy as np


def make_rare_class_data(image_count):
    """Returns 8×8 images and labels. The mean pixel is about 0.4 for class 0, and 0.6 for the 6% of class 1."""
    generator = np.random.default_rng(0)
    labels = (generator.random(image_count) < 0.06).astype(int)
    means = 0.4 + 0.2 * labels + generator.normal(0, 0.08, image_count)
    images = means[:, None, None, None] + generator.normal(0, 0.02, (image_count, 8, 8, 1))
    return images.clip(0, 1).astype(np.float32), labels


def build_threshold_model(threshold):
    """Predicts class 1 where the mean pixel value exceeds `threshold`."""
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    model.set_weights([np.array([[0, 31.0]]), np.array([0, -31.0 * threshold])])
    return model
