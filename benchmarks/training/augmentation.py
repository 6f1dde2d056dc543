"""Three epochs of fine-tuning with `--augment=photo`, with `robust`, and with `photo` plus `keras.layers.AugMix`.

The base models are `--cifar_models`, or those of `models.cifar`. AugMix is slow, so it runs on the first model only.
"""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures, LabeledImages
from benchmarks.models.cifar import ARCHITECTURES
from benchmarks.timing import time_call
from tfrobust.training.augmentation import Augmentation

_METHODS = ("photo", "robust", "AugMix")


def _finetune_model(path: Path, method: str, dataset: LabeledImages) -> keras.Model:
    """Fine-tunes the model at `path`. AugMix is a first layer, so it gets the same loop, schedule, crops and flips."""
    model = keras.models.load_model(path)
    if method == "AugMix":
        model = keras.Sequential([keras.Input(dataset[0].shape[1:]), keras.layers.AugMix((0, 1), seed=0), model])
    augment = "robust" if method == "robust" else "photo"
    return tfrobust.train(dataset, model=model, input_range=(0, 1), augment=augment, epochs=3, quiet=True)


def _format_accuracies(model: keras.Model, fixtures: BenchmarkFixtures) -> str:
    def compute_correctness(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return model.predict(images, 250, verbose=0).argmax(axis=1) == labels

    with np.load(str(fixtures.cifar_corrupted)) as cifar_c:
        is_correct = compute_correctness(cifar_c["x"] / np.float32(255), cifar_c["y"])
        is_dissimilar = ~np.isin(cifar_c["kind"], Augmentation(robust=True).similar_corruptions)
    clean_accuracy = compute_correctness(*tfrobust.load_data(fixtures.cifar, "test")).mean()
    return (
        f"clean {clean_accuracy:.3f}, corrupted {is_correct.mean():.3f}, "
        f"on corruptions unlike robust's {is_correct[is_dissimilar].mean():.3f}"
    )


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the accuracies of each model before and after each method, and the training times."""
    if not fixtures.cifar_corrupted:
        yield "Skipped: --cifar_corrupted is required."
        return
    dataset = tfrobust.load_data(fixtures.cifar, "train")
    for index, path in enumerate(fixtures.specified_cifar_models or map(fixtures.get_keras_cifar_model, ARCHITECTURES)):
        yield f"{path.stem}, base model: {_format_accuracies(keras.models.load_model(path), fixtures)}"
        seconds = {}
        for method in _METHODS[:2] if index else _METHODS:
            seconds[method], model = time_call(_finetune_model, path, method, dataset)
            timing = f"{seconds[method]:.0f} s, {seconds[method] / seconds['photo']:.2f}× photo's"
            yield f"{path.stem}, {method}: {_format_accuracies(model, fixtures)}; {timing}"
