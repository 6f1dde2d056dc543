"""An inspection task with a rare class, and a model for it."""

import keras
import numpy as np

import tfrobust


def make_dataset(seed, image_count, defect_rate=0.06):
    """Returns 8x8 images whose mean intensity is 0.4 for class 0 (ok) and 0.6 for class 1 (defect), with overlap."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(image_count) < defect_rate).astype(int)
    means = 0.4 + 0.2 * labels + rng.normal(0, 0.08, image_count)
    images = means[:, None, None, None] + rng.normal(0, 0.02, (image_count, 8, 8, 1))
    return np.clip(images, 0, 1).astype(np.float32), labels


def export_defect_model(directory, **options):
    """Exports a model whose argmax is a defect where the mean intensity exceeds 0.59, and returns `directory`."""
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    model.set_weights([np.array([[0, 31.0]]), np.array([0, -31.0 * 0.59])])
    tfrobust.export(
        model, make_dataset(0, 4000), directory, input_range=(0, 1), classes="ok,defect", quiet=True, **options
    )
    return directory
