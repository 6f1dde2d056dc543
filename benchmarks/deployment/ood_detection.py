"""Out-of-distribution detection by the scores of `check` and by an export's centroids. Nothing is timed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.backends.served_model import open_export
from tfrobust.data.images.resizing import resize


def _compare_detectors(
    name: str, model_path: Path, source: str | Path, ood_images: np.ndarray, directory: Path, max_error: float = 0.01
) -> Iterator[str]:
    """Yields each AUROC for the test split of `source` against `ood_images`. The export is written to `directory`."""
    record = tfrobust.export(
        model_path, source, directory, max_error=max_error, input_range=(0, 1), overwrite=True, quiet=True
    )
    served_model = open_export(directory)
    ood_images = resize(ood_images, served_model.geometry)
    report = tfrobust.check(model_path, source, ood=ood_images, checks=["ood"], input_range=(0, 1), quiet=True)
    [result] = report.models.values()
    [ood_result] = result["ood"]["sets"].values()
    aurocs = {score_name: metrics["auroc"]["value"] for score_name, metrics in ood_result["scores"].items()}
    yield f"{name}, AUROC in check: " + ", ".join(f"{score_name} {auroc:.4f}" for score_name, auroc in aurocs.items())

    test_distances = served_model.decide(tfrobust.load_data(source, "test")[0])["distance"]
    ood_outputs = served_model.decide(ood_images)
    is_ood = np.repeat([0, 1], [len(test_distances), len(ood_images)])
    centroid_auroc = roc_auc_score(is_ood, np.append(test_distances, ood_outputs["distance"]))
    difference = centroid_auroc - aurocs["nearest_neighbour"]
    yield f"  with the export's centroids {centroid_auroc:.4f}, {difference:+.4f} from the nearest neighbor score"
    yield (
        f"  at --max_error={max_error} it accepts {record.accepted_share:.1%} of the test images, with an error rate "
        f"of {record.accepted_error:.2%}, and {ood_outputs['accept'].mean():.1%} of the out-of-distribution images"
    )


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the detection results for three pairs of in-distribution and out-of-distribution datasets."""
    images, labels = fixtures.load_mnist("train")
    test_images, test_labels = fixtures.load_mnist("test")
    train_mask = labels < 5
    test_mask = test_labels < 5
    subset_path = fixtures.work_directory / "digits_0_to_4.npz"
    np.savez(
        subset_path,
        x_train=images[train_mask],
        y_train=labels[train_mask],
        x_test=test_images[test_mask],
        y_test=test_labels[test_mask],
    )
    subset_model_path = fixtures.work_directory / "table1_0_to_4" / "model.keras"
    if not subset_model_path.exists():
        tfrobust.train(subset_path, subset_model_path.parent, network="table1", epochs=1, quiet=True)
    fashion_images, _ = tfrobust.load_data(fixtures.fashion_mnist, "test")
    directory = fixtures.work_directory / "served"
    yield from _compare_detectors(
        "table1, 0–4 against 5–9", subset_model_path, subset_path, test_images[~test_mask], directory
    )
    yield from _compare_detectors(
        "table1, MNIST against Fashion-MNIST", fixtures.get_mnist_model(), fixtures.mnist, fashion_images, directory
    )
    yield from _compare_detectors(
        "CIFAR-10 against Fashion-MNIST", fixtures.cifar_models[0], fixtures.cifar, fashion_images, directory, 0.1
    )
