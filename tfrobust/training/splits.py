"""Splits a dataset into training and validation images, and records the split to detect leakage later."""

import dataclasses

import numpy as np

from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError
from tfrobust.core.training_record import TrainingRecord
from tfrobust.data.class_names import resolve_class_names
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.class_mapping import list_class_mappings

SPLIT_VERSION = 2
_EMPTY_IDS = np.empty(0, np.uint64)


def relabel_dataset(dataset: ImageDataset, class_names: tuple[str, ...]) -> ImageDataset:
    """Returns `dataset` with each label replaced by the index of its class in `class_names`."""
    class_names = resolve_class_names(class_names, dataset.class_count)
    class_mapping = list_class_mappings(class_names, (), len(class_names), dataset)[0]
    labels = class_mapping.map_labels(dataset, len(class_names))[dataset.y_true]
    return dataclasses.replace(dataset, labels=labels, class_names=class_names, has_directory_labels=False)


def get_trained_ids(record: TrainingRecord | None, split: ImageDataset) -> np.ndarray:
    """Returns the ids of the training images in `record`.

    A format 1 record stores only held-out row indices, which are resolved against `split` if its fingerprint matches.
    """
    if record and record.trained_ids is not None:
        return record.trained_ids
    if record and record.fingerprint == split.compute_fingerprint():
        return split.exclude(np.array(record.held_out, int)).ids
    return _EMPTY_IDS


def _choose_validation_indices(dataset: ImageDataset, is_new: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns up to `count` sorted indices, with each class in proportion to its size in the entire `dataset`.

    Classes with a single image are excluded, and then the images for which `is_new` is false. Each exclusion applies
    only if it leaves at least half of `count`.
    """
    labels = dataset.y_true
    candidates = np.flatnonzero(np.bincount(labels)[labels] > 1)
    if 2 * len(candidates) < count:
        candidates = np.arange(len(dataset))
    indices = candidates[dataset.take(candidates).choose_indices(count, seed)]
    if is_new.all():
        return indices
    shuffled_indices = np.random.default_rng(seed).permutation(np.flatnonzero(is_new))
    shuffled_labels = labels[shuffled_indices]
    class_quotas = enumerate(np.bincount(labels[indices]))
    new_indices = np.concatenate([shuffled_indices[shuffled_labels == label][:quota] for label, quota in class_quotas])
    return np.sort(new_indices) if 2 * len(new_indices) >= count else indices


def _choose_version1_indices(dataset: ImageDataset, is_new: np.ndarray, count: int, config: TrainConfig) -> np.ndarray:
    """Returns the validation indices of a run that began with a checkpoint of format 1 or 2."""
    candidates = np.arange(len(dataset))
    if config.model is not None:
        has_larger_class = np.bincount(dataset.y_true)[dataset.y_true] > 1
        for is_eligible in (is_new, has_larger_class):
            if 2 * is_eligible[candidates].sum() >= count:
                candidates = candidates[is_eligible[candidates]]
    return candidates[dataset.take(candidates).choose_indices(count, config.seed + 1)]


def split_validation(
    dataset: ImageDataset,
    config: TrainConfig,
    previously_trained_ids: np.ndarray = _EMPTY_IDS,
    version: int = SPLIT_VERSION,
) -> tuple[ImageDataset, ImageDataset]:
    """Returns a seeded, stratified split of `dataset` into training and validation images.

    Every class with at least 2 images is in both sets, if the validation set is large enough. That set avoids
    `previously_trained_ids`. `version` selects the algorithm, so that a resumed run keeps its split.

    Raises:
        InputError: If `dataset` has fewer than 2 images or 2 classes.
    """
    dataset = dataset.sample(config.limit, config.seed)
    if len(dataset) < 2 or dataset.class_count < 2:
        raise InputError(
            f"{dataset.name} has {len(dataset)} image(s) in {dataset.class_count} class(es), "
            "but training requires at least 2 images and 2 classes."
        )
    validation_size = max(1, round(len(dataset) * config.validation_fraction))
    is_new = np.ones(len(dataset), bool)
    if len(previously_trained_ids):  # Computing the ids decodes every image.
        is_new = ~np.isin(dataset.ids, previously_trained_ids)
    if version == 1:
        indices = _choose_version1_indices(dataset, is_new, validation_size, config)
    else:
        indices = _choose_validation_indices(dataset, is_new, validation_size, config.seed + 1)
    return dataset.exclude(indices), dataset.take(indices)


def compute_leakage_mask(dataset: ImageDataset, record: TrainingRecord) -> np.ndarray:
    """Returns for each image of `dataset` whether `record` lists it, or a duplicate, as a training image."""
    return np.isin(dataset.ids, _EMPTY_IDS if record.trained_ids is None else record.trained_ids)


def select_unseen_images(validation: ImageDataset, record: TrainingRecord) -> ImageDataset:
    """Deduplicates `validation`, and removes the training images of `record` unless that would leave it empty."""
    unique_images = validation.take(validation.find_unique()[0])
    return unique_images.take(np.flatnonzero(~compute_leakage_mask(unique_images, record))) or unique_images


def add_image_ids(
    record: TrainingRecord,
    split: ImageDataset,
    training: ImageDataset,
    validation: ImageDataset,
    previously_trained_ids: np.ndarray,
    *,
    has_complete_history: bool,
) -> TrainingRecord:
    """Returns `record` with `trained_ids`, `held_out_ids` and `held_out` set.

    Args:
        record: The record to complete.
        split: The entire training split, which `held_out` indexes.
        training: The images of this run.
        validation: The validation images. A duplicate of a training image is not recorded as held out.
        previously_trained_ids: Ids of the images of earlier runs.
        has_complete_history: Whether `previously_trained_ids` is complete. If not, no image is recorded as held out.
    """
    trained_ids = np.union1d(training.ids, previously_trained_ids)
    held_out = validation.take(np.flatnonzero(~np.isin(validation.ids, trained_ids) & has_complete_history))
    return dataclasses.replace(
        record,
        held_out=np.flatnonzero(np.isin(split.rows, held_out.rows)).tolist(),
        trained_ids=trained_ids,
        held_out_ids=np.unique(held_out.ids) if len(held_out) else _EMPTY_IDS,
    )
