"""Training time until table1 has a test macro F1 of 0.992, against a tuned `model.fit` with Adam.

`fit` gets a warmup, cosine decay, and tfrobust's batch size and precision. The remaining differences are Muon, the
one-pixel shifts and the initialization. Each time is that of the shortest run that reaches the target.
"""

from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import layers
from sklearn.metrics import f1_score

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures, LabeledImages
from benchmarks.timing import time_call
from tfrobust.config.train import TrainConfig
from tfrobust.training.trainer.distribution import detect_fastest_precision

_TARGET_F1 = 0.992
_MAX_EPOCH_COUNT = 4
_SEED_COUNT = 2
_PEAK_LEARNING_RATE = 2e-3


def _train_with_keras(dataset: LabeledImages, epoch_count: int, seed: int) -> keras.Model:
    precision = detect_fastest_precision()
    batch_size = TrainConfig.batch_size

    def create_block() -> list[keras.Layer]:
        convolutions = [layers.Conv2D(64, 3, padding="same", activation="relu", dtype=precision) for _ in range(2)]
        return [*convolutions, layers.MaxPooling2D(3, 2, "same", dtype=precision)]

    keras.utils.set_random_seed(seed)
    head_layers = [layers.Flatten(dtype=precision), layers.Dense(10, dtype=precision)]
    model = keras.Sequential([keras.Input((28, 28, 1)), *create_block(), *create_block(), *head_layers])
    step_count = epoch_count * len(dataset[0]) // batch_size
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, step_count * 0.95, warmup_target=_PEAK_LEARNING_RATE, warmup_steps=step_count * 0.05
    )
    model.compile(keras.optimizers.Adam(schedule), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(*dataset, batch_size, epoch_count, verbose=0)
    return model


def _train_with_tfrobust(dataset: LabeledImages, epoch_count: int, seed: int) -> keras.Model:
    return tfrobust.train(dataset, network="table1", epochs=epoch_count, seed=seed, quiet=True)


def _train_until_target(
    train_model: Callable[..., keras.Model], training_set: LabeledImages, test_set: LabeledImages, seed: int
) -> tuple[float, str]:
    """Returns the seconds and a summary of the shortest sufficient run. Schedules depend on length, so runs restart."""
    test_images, test_labels = test_set
    for epoch_count in range(1, _MAX_EPOCH_COUNT + 1):
        seconds, model = time_call(train_model, training_set, epoch_count, seed)
        logits = np.asarray(model.predict(test_images, 250, verbose=0), np.float32)
        if (macro_f1 := f1_score(test_labels, logits.argmax(axis=1), average="macro")) >= _TARGET_F1:
            break
    return seconds, f"F1 {macro_f1:.4f} in {seconds:.0f} s ({epoch_count} epoch(s))"


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields both training times for each seed, and their means."""
    training_set = fixtures.load_mnist("train")
    test_set = fixtures.load_mnist("test")
    timings = []
    for seed in range(_SEED_COUNT):
        seconds, summary = _train_until_target(_train_with_tfrobust, training_set, test_set, seed)
        keras_seconds, keras_summary = _train_until_target(_train_with_keras, training_set, test_set, seed)
        timings.append((seconds, keras_seconds))
        yield f"seed {seed}: {summary} against {keras_summary}"
    seconds, keras_seconds = np.mean(timings, axis=0)
    yield f"mean: {seconds:.0f} s against {keras_seconds:.0f} s, {keras_seconds / seconds:.1f}× as fast"
