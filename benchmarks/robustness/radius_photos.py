"""The `radius` benchmark on a photo model. Foolbox is tuned on 6 of the photos, with at most 30 steps."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from benchmarks.baselines.foolbox_attacks import FoolboxAttacker
from benchmarks.fixtures import PHOTOS_REQUIRED_MESSAGE, BenchmarkFixtures
from benchmarks.robustness.radius import compare_with_foolbox

_IMAGE_COUNT = 64
_TUNING_IMAGE_COUNT = 6
_MAX_STEP_COUNT = 30
_BATCH_SIZE = 16
_MAX_PIXEL_VALUE = 255


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the comparison with Foolbox for `fixtures.photo_model`."""
    if not fixtures.photo_model:
        yield PHOTOS_REQUIRED_MESSAGE
        return
    path = Path(fixtures.photo_model)
    attacker = FoolboxAttacker(keras.models.load_model(path), _MAX_PIXEL_VALUE, _BATCH_SIZE)
    images, labels = fixtures.load_photos(_IMAGE_COUNT)
    tuning_indices = np.linspace(0, len(images) - 1, _TUNING_IMAGE_COUNT).astype(int)
    attack_configs = attacker.tune_attacks(images[tuning_indices], _MAX_STEP_COUNT)
    yield compare_with_foolbox(path.stem, path, (images, labels), attacker, attack_configs, _MAX_PIXEL_VALUE)
