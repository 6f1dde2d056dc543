"""How often preprocessing validation rejects a correct and an incorrect pixel range, over many models and test sets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.core.model import ModelSpec
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source
from tfrobust.models.class_order_validation import InputMismatchError
from tfrobust.models.loading import load_model, open_for_dataset

type PixelRange = tuple[float, float]

_PIXEL_RANGES = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0))
_TRAINING_STEP_COUNTS = (10, 60, 400)
_BATCH_SIZE = 32
_TEST_SET_SIZES = (10, 30, 100, 1000)
_TEST_SETS_PER_SIZE = 3
_RARE_CLASS = 6


def _build_models(image_shape: tuple[int, ...], class_count: int) -> Iterator[keras.Model]:
    """Yields an MLP, a CNN, and a CNN with batch normalization."""
    normalized_layers = [
        layers.Conv2D(12, 3, 2, use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.ReLU(),
    ]
    for backbone_layers in ([], [layers.Conv2D(12, 3, 2, activation="relu")], normalized_layers):
        head_layers = [layers.Flatten(), layers.Dense(48, "relu"), layers.Dense(class_count)]
        yield keras.Sequential([keras.Input(image_shape), *backbone_layers, *head_layers])


def _iterate_rejections(
    model: Any, dataset: ImageDataset, pixel_ranges: Sequence[PixelRange], sizes: Sequence[int], seed: int
) -> Iterator[bool]:
    """Yields for each of `pixel_ranges` and `sizes` whether validation rejects it on a random subset of that size."""
    specs = [ModelSpec(source=model, preprocessing=Preprocessing(range=pixel_range)) for pixel_range in pixel_ranges]
    backend = open_for_dataset(specs[0], dataset)
    rng = np.random.default_rng(seed)
    for spec, size in itertools.product(specs, sizes):
        subset = dataset.take(np.sort(rng.permutation(len(dataset))[:size]))
        try:
            load_model(spec, subset, backend=backend)
        except InputMismatchError:
            yield True
        else:
            yield False


def _load_split(source: str, split: str, *, is_binary: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns 6,000 images and their labels. If `is_binary`, a label says whether the class is `_RARE_CLASS`."""
    dataset = open_source(source).read(split).sample(6000, 0)
    return dataset.read(), dataset.y_true == _RARE_CLASS if is_binary else dataset.y_true


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the numbers of false rejections and of true rejections."""
    false_rejections: list[bool] = []
    true_rejections: list[bool] = []
    accuracies = []
    sizes = _TEST_SET_SIZES * _TEST_SETS_PER_SIZE
    tasks = (
        (fixtures.mnist, False),
        (fixtures.fashion_mnist, False),
        (fixtures.fashion_mnist, True),
        (fixtures.cifar, False),
    )
    for source, is_binary in tasks:
        images, labels = _load_split(source, "train", is_binary=is_binary)
        test_images, test_labels = _load_split(source, "test", is_binary=is_binary)
        test_set = open_source((test_images, test_labels)).read("test")
        for seed, (low, high) in enumerate(_PIXEL_RANGES):
            keras.utils.set_random_seed(seed)
            for model in _build_models(images.shape[1:], int(labels.max()) + 1):
                model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
                for step_count in np.diff([0, *_TRAINING_STEP_COUNTS]):
                    indices = np.random.default_rng(step_count).integers(len(images), size=_BATCH_SIZE * step_count)
                    model.fit(low + (high - low) * images[indices], labels[indices].astype(int), _BATCH_SIZE, verbose=0)
                    y_pred = np.argmax(model(low + (high - low) * test_images[:1000]), 1)
                    accuracies.append(np.mean(y_pred == test_labels[:1000]))
                    false_rejections += _iterate_rejections(model, test_set, [(low, high)], sizes, len(accuracies))
                if not is_binary:
                    incorrect_ranges = [pixel_range for pixel_range in _PIXEL_RANGES if pixel_range != (low, high)]
                    true_rejections += _iterate_rejections(model, test_set, incorrect_ranges, [1000], 0)
    yield (
        f"{len(accuracies)} models with accuracy {min(accuracies):.2f} to {max(accuracies):.2f}, test sets of "
        f"{_TEST_SET_SIZES}: {sum(false_rejections)} of {len(false_rejections)} correct ranges rejected"
    )
    yield (
        f"1,000 test images, after {_TRAINING_STEP_COUNTS[-1]} steps: "
        f"{sum(true_rejections)} of {len(true_rejections)} incorrect ranges rejected"
    )
    if fixtures.photos:
        photos = open_source(fixtures.photos).read("test")
        model_path = fixtures.photo_model
        false_rejections = list(_iterate_rejections(model_path, photos, [(0.0, 255.0)], [10, 30, 100, 300] * 2, 0))
        true_rejections = list(_iterate_rejections(model_path, photos, [(0.0, 1.0), (-1.0, 1.0)], [30], 0))
        yield (
            f"photos: {sum(false_rejections)} of {len(false_rejections)} correct ranges and "
            f"{sum(true_rejections)} of {len(true_rejections)} incorrect ranges rejected"
        )
