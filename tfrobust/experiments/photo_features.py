"""Extracts the features of a frozen backbone once, for all heads and seeds of the study on photos."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

import tfrobust
from tfrobust.config.study import StudyConfig
from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import Geometry
from tfrobust.core.runtime.progress import track_progress
from tfrobust.corruptions import SEVERITY_COUNT, SUITES, corrupt, draw_cells
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.resizing import resize
from tfrobust.data.loading import open_source
from tfrobust.stats.image_random import ImageRandom
from tfrobust.training.backbone_features import Features, build_feature_function, compute_features
from tfrobust.training.plan import make_plan

_VALIDATION_FRACTION = 0.1
_IN_DISTRIBUTION_CLASS_FRACTION = 0.6
_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class PhotoFeatures:
    """The backbone features of each subset of the images.

    Attributes:
        training: In-distribution images to train heads on.
        validation: In-distribution images to fit temperatures on.
        clean: In-distribution test images.
        corrupted: The images of `clean`, each with one corruption.
        ood: Test images of the held-out classes.
        metadata: The class names, shapes and image counts, as JSON for the study's README.
    """

    training: Features
    validation: Features
    clean: Features
    corrupted: Features
    ood: Features
    metadata: dict[str, Any]


def _select_first_classes(dataset: ImageDataset, class_count: int) -> ImageDataset:
    subset = dataset.take(np.flatnonzero(dataset.y_true < class_count))
    return dataclasses.replace(subset, class_names=dataset.class_names[:class_count], has_directory_labels=False)


def _resolve_backbone(config: StudyConfig) -> str | keras.Model:
    """Returns `config.model`, or a newly trained small model if `config.quick`."""
    if config.quick:
        return tfrobust.train(config.dataset, epochs=1, precision="float32", **config.train_options)
    if config.model is None:
        raise InputError("The study on photos requires a pretrained Keras classifier. Pass its file as --model=PATH.")
    return config.model


def _compute_corrupted_features(
    feature_function: Callable[[np.ndarray], np.ndarray], dataset: ImageDataset, geometry: Geometry, *, quiet: bool
) -> Features:
    """Returns the features of `dataset` with one random common corruption of each image, applied before resizing."""
    kinds = list(SUITES["common"])
    ids = dataset.ids
    cells = draw_cells(ImageRandom(ids), len(kinds), 1)[:, 0]
    feature_batches = []
    with track_progress("Computing features", len(dataset), quiet=quiet) as advance:
        for rows, images in dataset.iterate_batches(_BATCH_SIZE):
            corrupted_images = []
            for image, cell, image_id in zip(images, cells[rows], ids[rows], strict=True):
                kind_index, severity_index = divmod(cell, SEVERITY_COUNT)
                rng = ImageRandom(image_id[None])
                corrupted_images.append(corrupt(image[None], "common", kinds[kind_index], severity_index + 1, rng))
            feature_batches.append(feature_function(resize(np.concatenate(corrupted_images), geometry)))
            advance(len(images))
    return Features(np.concatenate(feature_batches), dataset.y_true)


def extract_photo_features(config: StudyConfig, cache_directory: Path, *, quiet: bool) -> PhotoFeatures:
    """Returns the features of `config.dataset`, with the first 60% of its classes as in-distribution.

    Each subset is stored in `cache_directory` as soon as it is computed, so an interrupted extraction resumes.

    Raises:
        InputError: The dataset lacks a training or test split or has fewer than 3 classes, or no model is given.
    """
    source = open_source(config.dataset)
    training_split = source.read("train")
    test_split = source.read("test")
    class_count = round(_IN_DISTRIBUTION_CLASS_FRACTION * training_split.class_count)
    if class_count < 2 or not {"train", "test"} <= set(source.splits):
        raise InputError(
            f"The study on photos requires a --dataset with train and test splits and at least 3 classes, but "
            f"{training_split.name} has {training_split.class_count} classes and the splits {list(source.splits)}."
        )
    clean_set = _select_first_classes(test_split, class_count).sample(config.limit // 2, seed=0)
    ood_set = test_split.take(np.flatnonzero(test_split.y_true >= class_count)).sample(config.limit // 4, seed=0)
    train_config = TrainConfig(
        model=_resolve_backbone(config),
        freeze=True,
        head="softmax",
        image_size=config.image_size,
        input_range=config.input_range,
        resize="bilinear",
        limit=config.limit,
        validation_fraction=_VALIDATION_FRACTION,
    )
    plan = make_plan(_select_first_classes(training_split, class_count), train_config)
    specification = plan.build_specification(plan.config, "softmax")
    geometry = plan.training.geometry
    feature_function = build_feature_function(specification, geometry.shape)
    backbone_digest = plan.base_model and plan.base_model.info.digest

    def load_or_compute(name: str, dataset: ImageDataset, *, is_corrupted: bool = False) -> Features:
        key = repr((backbone_digest, specification.preprocessing, dataset.compute_digest()))
        path = cache_directory / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
        if not (backbone_digest and path.exists()):
            if is_corrupted:
                features = _compute_corrupted_features(feature_function, dataset, geometry, quiet=quiet)
            else:
                features = compute_features(feature_function, dataset.with_geometry(geometry), _BATCH_SIZE, quiet=quiet)
            temporary_path = cache_directory / "unfinished.npy"
            np.save(temporary_path, features.values)
            temporary_path.replace(path)
        return Features(np.load(path), dataset.y_true)

    class_names = training_split.class_names or tuple(map(str, range(training_split.class_count)))
    training_features = load_or_compute("training", plan.training)
    subsets = {"training": plan.training, "validation": plan.validation, "clean": clean_set, "unknown": ood_set}
    return PhotoFeatures(
        training=training_features,
        validation=load_or_compute("validation", plan.validation),
        clean=load_or_compute("clean", clean_set),
        corrupted=load_or_compute("corrupted", clean_set, is_corrupted=True),
        ood=load_or_compute("unknown", ood_set),
        metadata={
            "known": class_names[:class_count],
            "held_out": class_names[class_count:],
            "shape": geometry.shape,
            "width": training_features.values.shape[1],
            "images": {name: len(subset) for name, subset in subsets.items()},
        },
    )
