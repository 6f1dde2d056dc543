"""The `common` corruptions against the published ones: accuracy on CIFAR-10 and on photos, and speed at 224 pixels."""

import math
from collections.abc import Callable, Iterator

import imagecorruptions
import keras
import numpy as np

import tfrobust
from benchmarks.fixtures import PHOTOS_REQUIRED_MESSAGE, BenchmarkFixtures
from benchmarks.timing import time_call
from tfrobust.corruptions import SEVERITY_COUNT, SUITES, corrupt
from tfrobust.stats.image_random import ImageRandom

# Maps a uint8 image, a corruption name, a severity and a seed to the corrupted image.
type CorruptionFunction = Callable[[np.ndarray, str, int, int], np.ndarray]

_PHOTO_COUNT = 975
_REFERENCE_NAMES = {"elastic": "elastic_transform", "jpeg": "jpeg_compression"}
_Z_95 = 1.96


def _corrupt_with_tfrobust(image: np.ndarray, kind: str, severity: int, seed: int) -> np.ndarray:
    return corrupt(image[None] / np.float32(255), "common", kind, severity, ImageRandom(np.array([seed], np.uint64)))[0]


def _corrupt_with_imagecorruptions(image: np.ndarray, kind: str, severity: int, seed: int) -> np.ndarray:
    np.random.seed(seed)
    return imagecorruptions.corrupt(image, severity, _REFERENCE_NAMES.get(kind, kind))


def _compute_margin_of_error(values: np.ndarray) -> float:
    """Returns the half-width of the 95% confidence interval of the mean of `values`."""
    return _Z_95 * values.std() / math.sqrt(len(values))


def _compare_on_cifar(fixtures: BenchmarkFixtures, cifar_c: dict[str, np.ndarray]) -> Iterator[str]:
    """Compares with the arrays `cifar_c`. Both accuracies are estimates, so their difference is tested at 95%."""
    paths = {str(path): path for path in fixtures.cifar_models}
    report = tfrobust.check(paths, fixtures.cifar, input_range=(0, 1), checks=["corruptions"], quiet=True)
    for name, path in paths.items():
        scores = keras.models.load_model(path).predict(cifar_c["x"] / np.float32(255), 250, verbose=0)
        is_correct = scores.argmax(axis=1) == cifar_c["y"]
        result = report.models[name]
        mismatches = []
        for kind, metrics in result["corruptions"]["by_kind"].items():
            accuracy = metrics["accuracy"]
            reference = is_correct[cifar_c["kind"] == kind]
            margin = math.hypot((accuracy["high"] - accuracy["low"]) / 2, _compute_margin_of_error(reference))
            if abs(accuracy["value"] - reference.mean()) > margin:
                mismatches.append(f"{kind} {accuracy['value']:.3f} against {reference.mean():.3f}")
        yield (
            f"{path.stem}: {result['metrics']['corruption_accuracy']['value']:.4f} against CIFAR-10-C's "
            f"{is_correct.mean():.4f}; corruptions with a significant difference: {', '.join(mismatches) or 'none'}"
        )


def _compare_on_photos(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Compares with imagecorruptions. Each photo gets the same corruption and severity from both libraries."""
    images, labels = fixtures.load_photos(_PHOTO_COUNT)
    pixels = np.rint(images * 255).astype(np.uint8)
    model = keras.models.load_model(fixtures.photo_model)
    corruptions = [(kind, severity) for severity in range(1, SEVERITY_COUNT + 1) for kind in SUITES["common"]]

    def corrupt_batch(function: CorruptionFunction, batch: np.ndarray) -> np.ndarray:
        return np.stack(
            [function(image, *corruptions[index % len(corruptions)], index) for index, image in enumerate(batch)]
        )

    def evaluate_library(function: CorruptionFunction) -> tuple[float, np.ndarray]:
        corrupt_batch(function, pixels[: len(SUITES["common"])])  # imagecorruptions compiles on first use.
        seconds, corrupted_images = time_call(corrupt_batch, function, pixels)
        return seconds, model.predict(corrupted_images, 16, verbose=0).argmax(axis=1) == labels

    seconds, is_correct = evaluate_library(_corrupt_with_tfrobust)
    reference_seconds, is_reference_correct = evaluate_library(_corrupt_with_imagecorruptions)
    differences = np.subtract(is_correct, is_reference_correct, dtype=float)
    yield (
        f"{len(images)} photos: accuracy {is_correct.mean():.4f} against imagecorruptions' "
        f"{is_reference_correct.mean():.4f}, a difference of {differences.mean():+.4f} ± "
        f"{_compute_margin_of_error(differences):.4f}"
    )
    yield f"at 224 px: {seconds:.1f} s against {reference_seconds:.1f} s, {reference_seconds / seconds:.1f}× as fast"


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the comparisons with CIFAR-10-C and with imagecorruptions."""
    if fixtures.cifar_corrupted:
        yield from _compare_on_cifar(fixtures, dict(np.load(fixtures.cifar_corrupted)))
    else:
        yield "Skipped CIFAR-10-C: --cifar_corrupted is required."
    yield from _compare_on_photos(fixtures) if fixtures.photos else [PHOTOS_REQUIRED_MESSAGE]
