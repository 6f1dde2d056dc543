"""A default check of 10,000 digits as a process, for dense models with 100 and with 1,000 classes.

The weights are random, and each image is labeled with the model's prediction.
"""

from collections.abc import Iterator

import keras
import numpy as np

from benchmarks.fixtures import BenchmarkFixtures


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the resource usage for each number of classes, and their ratio."""
    images, _ = fixtures.load_mnist("test")
    model_path = fixtures.work_directory / "classes.keras"
    data_path = fixtures.work_directory / "classes.npz"
    usages = []
    for class_count in (100, 1000):
        keras.utils.set_random_seed(0)
        hidden_layers = [keras.layers.Flatten(), keras.layers.Dense(128, "relu")]
        model = keras.Sequential([keras.Input(images.shape[1:]), *hidden_layers, keras.layers.Dense(class_count)])
        model.layers[-1].bias.assign(-np.mean(model(images), axis=0))  # Otherwise only a few classes are predicted.
        model.save(model_path)
        np.savez(data_path, x=images, y=np.argmax(model(images), axis=1))
        usages.append(fixtures.measure_check(model_path, f"--dataset={data_path}", "--input_range=0:1"))
        yield f"{class_count:,} classes: {usages[-1]}"
    yield usages[1].format_relative_to(usages[0])
