"""Splits the images of an export into reference images for centroids, a fitting split and a testing split."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tfrobust.config.export import ExportConfig
from tfrobust.core.errors import InputError, format_list
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.identity import hash_ids
from tfrobust.data.source import Source
from tfrobust.metrics.validity import get_class_name
from tfrobust.models.leakage import describe_training_split, find_presumed_training_images, find_training_images
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.policy.centroids import MIN_CLUSTER_SIZE, sample_stratified
from tfrobust.policy.guarantee import FITTING_FRACTION, Guarantee
from tfrobust.policy.infeasibility import get_min_calibration_count
from tfrobust.policy.reference_embeddings import get_max_reference_count
from tfrobust.policy.rule_fitting import RuleObjective
from tfrobust.policy.thresholds import get_min_accepted_count

_MIN_CALIBRATION_COUNT = 50
_MAX_FITTING_COUNT = 20_000


class CannotExportError(InputError):
    """A model was opened but cannot be exported. Other candidates may still be exportable."""


@dataclasses.dataclass(frozen=True, eq=False)
class CalibrationSplit:
    """Distinct images with no known leakage, labeled with the model's output indices.

    Attributes:
        fitting: At most a fifth of the images. They fit the temperature and propose thresholds.
        testing: The other images, which test those thresholds.
        leaked: The images that were excluded because the model was trained on them.
        notes: Descriptions of the excluded images.
    """

    fitting: ImageDataset
    testing: ImageDataset
    leaked: ImageDataset
    notes: tuple[str, ...]


def _deduplicate(dataset: ImageDataset) -> ImageDataset:
    return dataset.take(dataset.find_unique()[0])


def sample_fitting_indices(dataset: ImageDataset, count: int, seed: int) -> np.ndarray:
    """Returns sorted indices of `count` images of `dataset`, by systematic sampling over the classes.

    Classes are represented in proportion, and every image has the same inclusion probability, so that rare classes keep
    their proportion of the testing split.
    """
    indices_by_class = np.lexsort((hash_ids(dataset.ids, seed), dataset.y_true))
    scaled_offsets = np.arange(count) * len(dataset) + np.random.default_rng(seed).integers(len(dataset))
    return np.sort(indices_by_class[scaled_offsets // count])


def _describe_class_shortfalls(model: PreprocessedModel, dataset: ImageDataset, objective: RuleObjective) -> list[str]:
    """Returns a sentence for each class that has too few images in `dataset` for the bound on its miss rate."""
    sentences = []
    class_sizes = np.bincount(dataset.y_true, minlength=model.info.class_count).tolist()
    for label, max_rate in objective.max_miss_rates.items():
        if (image_count := class_sizes[label]) >= (min_count := get_min_accepted_count(max_rate, objective.alpha)):
            continue
        name = get_class_name(model.info.class_names, label)
        sentences.append(
            f"--max_miss_rate={name}:{max_rate:g} needs at least {min_count:,} distinct calibration images of class "
            f"{name}, but there are {image_count:,}."
        )
        if image_count:
            min_rate = math.ceil(1e4 * (1 - objective.alpha ** (1 / image_count)) + 1e-6) / 1e4
            sentences.append(f"They support a miss rate of {min_rate:g} or more.")
    return sentences


def _find_absent_costly_classes(model: PreprocessedModel, dataset: ImageDataset, objective: RuleObjective) -> list[str]:
    """Returns the names of the classes that are not in `dataset`, and cost more to miss than some class that is."""
    if objective.costs is None or not len(dataset):
        return []
    max_costs = objective.costs.max(axis=1)
    labels = np.setdiff1d(np.flatnonzero(max_costs > max_costs[dataset.y_true].min()), dataset.y_true)
    return [get_class_name(model.info.class_names, label) for label in labels.tolist()]


def split_calibration_images(
    model: PreprocessedModel,
    source: Source,
    test: ImageDataset,
    training_ids: np.ndarray,
    guarantee: Guarantee,
    objective: RuleObjective,
    config: ExportConfig,
) -> CalibrationSplit:
    """Splits `test` into a fitting and a testing split, independently of how its images are ordered or stored.

    Args:
        model: The model to export.
        source: The source of `test`, whose training split counts as leakage.
        test: Labeled images.
        training_ids: Ids of the other candidates' training images. They are presumed to have trained a model that has
            no training record.
        guarantee: The requested guarantee, for the error message.
        objective: Supplies the costs and the bounds on miss rates, which need images of their classes.
        config: Supplies the seed.

    Raises:
        CannotExportError: If too few images remain after leakage and duplicates are excluded.
    """
    test = model.align_dataset(test)
    is_leaked = find_training_images(model.info, test, source) | find_presumed_training_images(
        model.info, test, training_ids
    )
    if source.is_training_split and is_leaked.all():
        raise CannotExportError(f"No guarantee can be tested: {describe_training_split(source)}.")
    held_out = test.take(np.flatnonzero(~is_leaked))
    dataset = _deduplicate(held_out)
    notes = []
    if is_leaked.any():
        notes.append(
            f"{is_leaked.sum():,} of the {len(test):,} images were excluded as leakage, "
            "because they are training images."
        )
    if len(dataset) < len(held_out):
        notes.append(f"{len(held_out) - len(dataset):,} images are duplicates of others, and each image counts once.")
    if shortfalls := _describe_class_shortfalls(model, dataset, objective):
        raise CannotExportError(" ".join([*shortfalls, *notes, "Pass more images, or a higher miss rate."]))
    if absent_classes := _find_absent_costly_classes(model, dataset, objective):
        raise CannotExportError(
            f"--costs gives a higher cost to classes with no calibration image: {format_list(absent_classes, 5)}. "
            "The rule would be fitted as if they never occur. Pass images with the class frequencies of production."
        )
    if len(dataset) < _MIN_CALIBRATION_COUNT:
        min_count = max(get_min_calibration_count(guarantee), _MIN_CALIBRATION_COUNT)
        requirement = "an export" if guarantee.max_error is None else f"--max_error={guarantee.max_error:g}"
        raise CannotExportError(
            f"{len(dataset):,} distinct calibration images are too few for {requirement}: "
            f"a model with no errors needs at least {min_count:,}. "
            + " ".join([*notes, "Pass more images that the model was not trained on."])
        )
    max_fitting_count = max(_MAX_FITTING_COUNT, 2 * MIN_CLUSTER_SIZE * model.info.class_count)
    fitting_indices = sample_fitting_indices(
        dataset, min(max_fitting_count, int(len(dataset) * FITTING_FRACTION)), config.seed
    )
    return CalibrationSplit(
        dataset.take(fitting_indices),
        dataset.exclude(fitting_indices),
        test.take(np.flatnonzero(is_leaked)),
        tuple(notes),
    )


def _can_map_labels(model: PreprocessedModel, dataset: ImageDataset) -> bool:
    try:
        model.class_mapping.map_labels(dataset, model.info.class_count)
    except InputError:
        return False
    return True


def iterate_reference_sets(
    model: PreprocessedModel, source: Source, split: CalibrationSplit, seed: int
) -> Iterator[ImageDataset]:
    """Yields candidate images for the centroids, best first: training images, then about half of `split.fitting`."""
    max_count = get_max_reference_count(model)

    def sample_reference(dataset: ImageDataset) -> ImageDataset:
        sort_keys = np.random.default_rng(seed).random(len(dataset))
        subset = _deduplicate(
            dataset.take(sample_stratified(dataset.y_true, sort_keys, min(1, max_count / len(dataset))))
        )
        return subset.take(np.flatnonzero(~np.isin(subset.ids, [*split.fitting.ids, *split.testing.ids])))

    if "train" in source.splits:
        training = source.read("train", max(max_count, 2 * MIN_CLUSTER_SIZE * model.info.class_count))
        if training.labels is not None and _can_map_labels(model, training):
            yield sample_reference(model.align_dataset(training))
    if len(split.leaked):
        yield sample_reference(split.leaked)
    fitting = split.fitting
    yield fitting.take(
        sample_stratified(fitting.y_true, hash_ids(fitting.ids, seed + 1), min(0.5, max_count / len(fitting)), 2 / 3)
    )


def describe_missing_centroids(model: PreprocessedModel, missing_labels: np.ndarray) -> str:
    """Returns a note that `missing_labels` have too few reference images for centroids, with a hint."""
    class_names = format_list((get_class_name(model.info.class_names, label) for label in missing_labels), 5)
    return (
        "There is no distance threshold, so more out-of-distribution inputs may be accepted: each class needs "
        f"{MIN_CLUSTER_SIZE} distinct images for a centroid, and there are too few of {class_names}. To add it, pass a "
        "--dataset that has a training split (train/ beside test/, or x_train and y_train) with at least "
        f"{MIN_CLUSTER_SIZE} images per class, or about 80 calibration images per class."
    )
