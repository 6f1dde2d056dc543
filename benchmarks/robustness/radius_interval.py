"""The coverage of the default confidence interval of the median radius on photos.

Every photo is attacked. Test sets are resampled from those results with replacement, and each is sampled as in a
default check, including the stopping rule.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.fixtures import PHOTOS_REQUIRED_MESSAGE, BenchmarkFixtures
from tfrobust.attacks.minimum_norm import search_radii
from tfrobust.core.model import ModelSpec
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.core.results import concatenate_tables
from tfrobust.data.loading import open_source
from tfrobust.evaluation.perturbations.radius_search import MARGINS, RADII, get_sample_sizes, is_interval_narrow
from tfrobust.models.loading import load_model
from tfrobust.stats.guided_median import estimate_guided_median

_SIMULATION_COUNT = 2000


def _simulate_check(radii: np.ndarray, margins: np.ndarray, generator: np.random.Generator) -> list[float]:
    """Returns the number of searches, and whether each norm's interval covers the median of `radii` `[2,N]`."""
    sample_sizes = get_sample_sizes(is_expensive=True)
    rows = generator.integers(radii.shape[1], size=sample_sizes[-1][1])
    for search_count, count in sample_sizes:
        known_radii = np.where(np.arange(count) < search_count, radii[:, rows[:count]], np.nan)
        samples = list(zip(known_radii, margins[:, rows[:count]], strict=True))
        if all(is_interval_narrow(*sample) for sample in samples):
            break
    _, lows, highs = np.transpose([estimate_guided_median(*sample) for sample in samples])
    medians = np.median(radii, axis=1)
    return [search_count, *((lows <= medians) & (medians <= highs))]


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the coverage and the mean number of searches for each photo model."""
    if not fixtures.photos or not fixtures.photo_model:
        yield PHOTOS_REQUIRED_MESSAGE
        return
    dataset = open_source(fixtures.photos).read("test")
    for path in (Path(fixtures.photo_model), fixtures.get_imagenet_model("MobileNetV2")):
        spec = ModelSpec(source=path, preprocessing=Preprocessing(range=(0, 255)))
        model = load_model(spec, dataset, trust_inputs=True)
        table = concatenate_tables(
            [search_radii(model, images) for _, images in model.align_dataset(dataset).iterate_batches(16)]
        )
        radii, margins = (np.stack([table[key] for key in keys]) for keys in (RADII, MARGINS))
        generator = np.random.default_rng(0)
        simulations = [_simulate_check(radii, margins, generator) for _ in range(_SIMULATION_COUNT)]
        search_count, l2_coverage, linf_coverage = np.mean(simulations, axis=0)
        yield (
            f"{path.stem}, true L2 median {np.median(radii[0]):.4f}: covered in {l2_coverage:.1%} (L2) and "
            f"{linf_coverage:.1%} (L∞) of {_SIMULATION_COUNT:,} test sets, after {search_count:.0f} searches on average"
        )
