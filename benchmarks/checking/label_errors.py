"""Detection of label errors when 3% of MNIST's test labels are flipped, against cleanlab. Nothing is timed."""

from collections.abc import Iterator

import keras
import numpy as np
from cleanlab.filter import find_label_issues
from scipy import special
from sklearn.metrics import precision_recall_fscore_support

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures

_NOISE_RATE = 0.03
_SEED_COUNT = 3
# The first is cleanlab's default.
_CLEANLAB_FILTERS = ("prune_by_noise_rate", "prune_by_class", "both", "confident_learning")


def _flip_labels(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns a copy of `labels` in which a fraction `_NOISE_RATE` is replaced by a uniformly random other digit."""
    rng = np.random.default_rng(seed)
    noisy_labels = labels.copy()
    indices = rng.choice(len(labels), round(_NOISE_RATE * len(labels)), replace=False)
    noisy_labels[indices] = (labels[indices] + rng.integers(1, 10, len(indices))) % 10
    return noisy_labels


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the recall, precision and F1 of each detector, for each network."""
    images, labels = fixtures.load_mnist("test")
    detector_names = ("tfrobust", *(f"cleanlab, {name}" for name in _CLEANLAB_FILTERS))
    for network in ("table1", "mlp"):
        path = fixtures.get_mnist_model(network)
        probabilities = special.softmax(keras.models.load_model(path).predict(images, 500, verbose=0), axis=1)
        scores_by_seed = []
        for seed in range(_SEED_COUNT):
            noisy_labels = _flip_labels(labels, seed)
            report = tfrobust.check(path, (images, noisy_labels), checks=[], quiet=True)
            masks = [report.images().suspect_label.to_numpy(bool)]
            masks += [
                find_label_issues(noisy_labels, probabilities, filter_by=name, n_jobs=1) for name in _CLEANLAB_FILTERS
            ]
            is_flipped = noisy_labels != labels
            scores_by_seed.append(
                [precision_recall_fscore_support(is_flipped, mask, average="binary")[:3] for mask in masks]
            )
        yield f"{network}, accuracy {np.mean(probabilities.argmax(axis=1) == labels):.1%}; means of {_SEED_COUNT} seeds"
        for name, (precision, recall, f1) in zip(detector_names, np.mean(scores_by_seed, axis=0), strict=True):
            yield f"  {name}: recall {recall:.1%}, precision {precision:.1%}, F1 {f1:.3f}"
