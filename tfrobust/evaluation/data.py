"""`EvaluationData`: the datasets that all models of one run share."""

import functools
import os
import platform
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import tfrobust
from tfrobust.config.measurement import MeasurementConfig
from tfrobust.core.errors import InputError
from tfrobust.core.model import ModelInfo
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Geometry
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.perturbations.image_cache import DEFAULT_MAX_BYTES, ImageCache
from tfrobust.metrics.ood import MAX_REFERENCE_COUNT
from tfrobust.metrics.validity import MIN_WEAK_CLASS_SIZE
from tfrobust.models.leakage import get_held_out_images, open_labeled_source
from tfrobust.models.ood_datasets import open_ood_sets
from tfrobust.storage.result_cache import ResultCache

# An input that a cached result can depend on.
Dependency = Literal["test", "class_sizes", "training", "held_out", "validation", "ood", "rotation_image", "machine"]
_CHUNK_SIZE = 512
_MAX_UNREPORTED_OVERSAMPLING = 0.02
_DEFAULT_ROTATION_CLASS = 6  # Maeda et al. rotate a 6.


class EvaluationData:
    """Opens all datasets of a run at once, so that an invalid argument fails before any measurement.

    Args:
        config: The measurement options.
        dataset: The labeled source, whose test split is measured.
        ood: The out-of-distribution sources.
        validation: The labeled source to fit the temperature on.
        stored_range: The pixel range of the training data, as the models store it.
        has_multiple_models: Whether corrupted images are worth caching for later models.
        has_ood_check: Whether the `ood` check runs. Otherwise only exports are given the OOD images.

    Attributes:
        source: The opened `dataset`.
        full_test: The whole test split.
        test: The sample of `full_test` that `--limit` selects.
        ood_sets: The OOD datasets, by name.
        needs_reference: Whether reference embeddings are needed for distance-based OOD scores.
        validation: The validation images, or None.
        is_validation_training_split: Whether `--validation` names a training split.
        rotation_index: The index in `full_test` of the image whose confidence by angle is plotted.
        image_cache: Keeps corrupted images between models.

    Raises:
        InputError: If a source is invalid, or `config.rotation_image` is out of range.
    """

    def __init__(
        self,
        config: MeasurementConfig,
        dataset: Any,
        ood: Any = None,
        validation: Any = None,
        *,
        stored_range: Bounds | None = None,
        has_multiple_models: bool = False,
        has_ood_check: bool = True,
    ) -> None:
        self.source = open_labeled_source(dataset, config.data_range, config, stored_range)
        self.full_test = self.source.read("test")
        y_true = self.full_test.y_true  # This raises if the images have no labels.
        self.test = self.full_test.sample(config.limit, config.seed, min_class_size=MIN_WEAK_CLASS_SIZE)
        self.ood_sets = open_ood_sets(ood, config, self.test)
        self.needs_reference = has_ood_check and bool(self.ood_sets)
        self.validation = None
        self._validation_notes = list[str]()
        self.is_validation_training_split = False
        if validation is not None:
            validation_source = open_labeled_source(
                validation,
                config.validation_range,
                config,
                self.test.data_range,
                name="the validation data",
                range_flag="validation_range",
                is_table_optional=True,
            )
            self.is_validation_training_split = validation_source.is_training_split
            self.validation = validation_source.read("validation")
            self._validation_notes = [f"Validation data: {note}" for note in validation_source.notes]
        if (config.rotation_image or 0) >= len(self.full_test):
            raise InputError(
                f"--rotation_image={config.rotation_image} is out of range: there are {len(self.full_test):,} test "
                f"images. Pass an index from 0 to {len(self.full_test) - 1}."
            )
        default_index = int(np.argmax(y_true == _DEFAULT_ROTATION_CLASS))
        self.rotation_index = default_index if config.rotation_image is None else config.rotation_image
        self.image_cache = ImageCache(DEFAULT_MAX_BYTES if has_multiple_models else 0)
        self._seed = config.seed
        self._get_training_split = functools.cache(self._read_training_split)
        self._get_shared_digest = functools.cache(self._compute_shared_digest)

    @property
    def notes(self) -> list[str]:
        """Sentences for the report on how the data was read and sampled."""
        notes = [*self.source.notes, *self._validation_notes]
        class_sizes = np.bincount(self.full_test.y_true)
        sampled_frequencies = np.bincount(self.test.y_true, minlength=len(class_sizes)) / len(self.test)
        is_rare = class_sizes < np.mean(class_sizes[class_sizes > 0]) / 2
        oversampling = (sampled_frequencies - class_sizes / class_sizes.sum())[is_rare].sum()
        if oversampling > _MAX_UNREPORTED_OVERSAMPLING:
            notes.append(
                f"--limit first samples up to {MIN_WEAK_CLASS_SIZE} images of each class, so rare classes are "
                f"overrepresented by {100 * oversampling:.0f} percentage points. Accuracy, corruption accuracy and the "
                "metrics of each class are weighted to undo that. Raise --limit for the other metrics to represent the "
                "whole dataset."
            )
        return notes

    def count_omitted_images(self, label_to_class: np.ndarray, class_count: int) -> np.ndarray:
        """Counts the test images that `--limit` omitted, for each of a model's `class_count` classes."""
        counts = np.bincount(self.full_test.y_true)
        counts -= np.bincount(self.test.y_true, minlength=len(counts))
        # A numeric label above all sampled labels is not in `label_to_class`, and is its own class.
        classes = np.concatenate([label_to_class, np.arange(len(label_to_class), len(counts))])[: len(counts)]
        is_valid = (classes >= 0) & (classes < class_count)
        return np.bincount(classes[is_valid], counts[is_valid], minlength=class_count).astype(int)

    def load_cached_ids(self, cache: ResultCache) -> None:
        """Loads the image ids of unchanged datasets from `cache`, so that their files need no decoding."""
        if not cache.is_persistent:
            return
        for entry_name, dataset in self._get_id_cache_entries().items():
            if entry := cache.load(entry_name, tfrobust.__version__):
                dataset.set_cached_ids(entry[0]["id"])

    def compute_ids(self, cache: ResultCache, geometries: Sequence[Geometry], *, quiet: bool) -> None:
        """Computes the id of every test and OOD image, so that a corrupt file fails before any measurement.

        Args:
            cache: Receives the ids for later runs.
            geometries: The models' input geometries, for which the decoded images are kept.
            quiet: Whether to hide the progress bar.
        """
        datasets = [self.test, *self.ood_sets.values()]
        with track_progress("Reading images", sum(map(len, datasets)), quiet=quiet) as advance:
            for dataset in datasets:
                dataset.register_sizes(geometries)
                for chunk in dataset.with_geometry(geometries[0]).iterate_chunks(_CHUNK_SIZE):
                    advance(len(chunk.ids))
        if not cache.is_persistent:
            return
        for entry_name, dataset in self._get_id_cache_entries().items():
            if entry_name not in cache.used_names:
                cache.save(entry_name, tfrobust.__version__, {"id": dataset.ids})

    def read_reference_images(self) -> ImageDataset | None:
        """Returns enough of the training split for the reference embeddings, or None if there is no such split."""
        return self._get_training_split(MAX_REFERENCE_COUNT)

    def read_held_out_images(self, info: ModelInfo) -> ImageDataset | None:
        """Returns the images of the training split that the model of `info` stores as held out of its training."""
        training = self._get_training_split() if info.training else None
        return get_held_out_images(info, training) if training else None

    def compute_digest(self, dependency: Dependency, info: ModelInfo) -> Any:
        """Returns the value that represents `dependency` in a cache key of the model of `info`."""
        if dependency == "held_out":
            held_out = self.read_held_out_images(info)
            return held_out.compute_digest() if held_out else None
        return self._get_shared_digest(dependency)

    def _get_id_cache_entries(self) -> dict[str, ImageDataset]:
        """Returns the test and OOD datasets, by the name of the cache entry for their ids."""
        digests = [self._get_shared_digest("test"), *self._get_shared_digest("ood").values()]
        datasets = [self.test, *self.ood_sets.values()]
        return {f"{digest}-ids": dataset for digest, dataset in zip(digests, datasets, strict=True)}

    def _read_training_split(self, limit: int | None = None) -> ImageDataset | None:
        """Returns the training split, if there is one. Reading a stream may stop after `limit` images."""
        return self.source.read("train", limit) if "train" in self.source.splits else None

    def _compute_shared_digest(self, dependency: Dependency) -> Any:
        """Implements `compute_digest` for the dependencies that are the same for all models."""
        match dependency:
            case "test":
                return self.test.compute_digest()
            case "class_sizes":
                return np.bincount(self.full_test.y_true)
            case "ood":
                return {name: dataset.compute_digest() for name, dataset in self.ood_sets.items()}
            case "rotation_image":
                return self.rotation_index, self.full_test.take(np.array([self.rotation_index])).compute_digest()
            case "training":
                training = self.read_reference_images() if self.needs_reference else None
                return training.sample(MAX_REFERENCE_COUNT, self._seed).compute_digest() if training else None
            case "validation":
                return (
                    (self.validation.compute_digest(), self.is_validation_training_split) if self.validation else None
                )
            case "machine":
                return platform.node(), platform.machine(), os.process_cpu_count()
        raise ValueError(f"Unknown dependency {dependency!r}. Expected a value of `Dependency`.")
