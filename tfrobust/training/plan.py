"""Resolves the data, the base model and the configuration of a training run before its first step."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.core.heads import EVIDENCE, get_evidential_head_name
from tfrobust.core.preprocessing import Preprocessing, format_shape
from tfrobust.core.training_record import TrainingRecord
from tfrobust.data.class_names import resolve_class_names
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source, resolve_source_name
from tfrobust.models.loading import prefix_errors_with
from tfrobust.models.specs import read_stored_data_range
from tfrobust.training.augmentation import Augmentation
from tfrobust.training.model_building.base_model import BaseModel, load_base_model, make_model_spec
from tfrobust.training.model_building.classifier_head import adapt_base_model
from tfrobust.training.model_building.networks import build_network
from tfrobust.training.model_building.specification import ModelSpecification
from tfrobust.training.splits import SPLIT_VERSION, add_image_ids, get_trained_ids, relabel_dataset, split_validation

_MAX_DEFAULT_IMAGE_SIZE = 256
_REBUILD_HINT = "Build it with the Functional API of Keras 3, load its weights, and save it as .keras."


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingPlan:
    """The resolved inputs of a training run.

    Attributes:
        config: The configuration, with `head` and `classes` resolved.
        dataset_name: Name or path of the data source. Empty for in-memory data.
        split: The entire training split, as read from the source.
        dataset: `split`, resized to the model's input and labeled with its output indices.
        training: The images of `dataset` to train on.
        validation: The held-out images of `dataset`.
        class_count: Number of classes of the trained model.
        base_model: The model to fine-tune, or None for a built-in network.
        previously_trained_ids: Ids of the images that the base model records from earlier training runs.
        notes: Messages about how the data was read.
        split_version: The version of the algorithm that selected `validation`.
    """

    config: TrainConfig
    dataset_name: str
    split: ImageDataset
    dataset: ImageDataset
    training: ImageDataset
    validation: ImageDataset
    class_count: int
    base_model: BaseModel | None
    previously_trained_ids: np.ndarray
    notes: tuple[str, ...]
    split_version: int = SPLIT_VERSION

    @property
    def augmentation(self) -> Augmentation:
        """The augmentation of the training images."""
        return Augmentation.from_config(self.config, self.training.shape)

    @property
    def has_complete_history(self) -> bool:
        """False if the base model may have been trained on images of this dataset without recording them.

        That is assumed for a third-party model with the same classes as the dataset.
        """
        if self.base_model is None:
            return True
        record = self.base_model.info.training
        return bool(record.held_out) if record else not self.base_model.has_same_classes

    def with_split_version(self, version: int) -> "TrainingPlan":
        """Returns a copy whose validation images are selected by the algorithm `version`."""
        training, validation = split_validation(self.dataset, self.config, self.previously_trained_ids, version)
        return dataclasses.replace(self, training=training, validation=validation, split_version=version)

    def build_specification(self, config: TrainConfig, head: str) -> ModelSpecification:
        """Builds the model with its initial weights, for the resolved `config` and the head named `head`."""
        train_size = len(self.training)
        if self.base_model is None:
            return ModelSpecification(build_network(config, head, self.training.shape, self.class_count, train_size))
        with (
            prefix_errors_with(make_model_spec(config)),
            as_input_error("The model cannot be rebuilt for training", _REBUILD_HINT),
        ):
            return adapt_base_model(self.base_model, config, head, train_size)

    def build_record(self) -> TrainingRecord:
        """Builds the training record that is stored with the trained model."""
        base_record = self.base_model and self.base_model.info.training
        corruptions = (*(base_record.augmented_kinds if base_record else ()), *self.augmentation.similar_corruptions)
        record = TrainingRecord(
            Path(self.dataset_name).name,
            self.split.compute_fingerprint(),
            held_out=[],
            class_names=list(self.training.class_names),
            preprocessing=self._get_recorded_preprocessing(),
            data_range=self.config.data_range,
            augmented_kinds=tuple(dict.fromkeys(corruptions)),
        )
        return add_image_ids(
            record,
            self.split,
            self.training,
            self.validation,
            self.previously_trained_ids,
            has_complete_history=self.has_complete_history,
        )

    def _get_recorded_preprocessing(self) -> Preprocessing:
        """Returns the preprocessing to store. `resize` and `fit` are set only if applied, specified or embedded."""
        (height, width, _), resize, fit = self.training.geometry
        resizing = self.config.preprocessing.with_defaults(
            self.base_model.info.preprocessing if self.base_model else Preprocessing()
        )
        if self.training.stored_shape is None or self.training.stored_shape[:2] != (height, width):
            resizing = dataclasses.replace(resizing, resize=resize, fit=fit)
        normalization = self.base_model.preprocessing if self.base_model else Preprocessing(range=(0, 1))
        return dataclasses.replace(normalization, size=(height, width), resize=resizing.resize, fit=resizing.fit)

    def describe(self, specification: ModelSpecification) -> list[str]:
        """Returns log lines on how the base model was adapted into `specification`. Empty for a built-in network."""
        if self.base_model is None:
            return []
        lines = [f"Model preprocessing: {' '.join(self.base_model.preprocessing.to_flags())}."]
        if not self.base_model.has_same_classes:
            names = f" ({format_list(self.training.class_names, 8)})" if self.training.class_names else ""
            lines.append(
                f"The model's {self.base_model.info.class_count:,} classes differ from the dataset's "
                f"{self.class_count:,}{names}, so its output layer is replaced."
            )
        is_trainable = [weight.trainable for weight in specification.model.weights if len(weight.shape) > 1]
        if not all(is_trainable) and not self.config.freeze:
            lines.append(
                f"Training {sum(is_trainable):,} of {len(is_trainable):,} kernels. The others have trainable=False."
            )
        return lines


def _resize_for_built_in_network(dataset: ImageDataset, config: TrainConfig) -> ImageDataset:
    """Returns `dataset` at `config.image_size`, or at its stored size if that is small enough."""
    if not config.image_size and dataset.is_resizable and max(dataset.shape[:2]) > _MAX_DEFAULT_IMAGE_SIZE:
        raise InputError(
            f"{dataset.name} has images of {format_shape(dataset.shape)}, but the default input size is limited to "
            f"{_MAX_DEFAULT_IMAGE_SIZE} pixels in height and width. Pass --image_size=N."
        )
    input_shape = (*(config.image_size or dataset.shape[:2]), dataset.shape[2])
    return dataset.with_geometry(config.preprocessing.to_geometry(input_shape))


def _inherit_head(config: TrainConfig, base_head: str) -> TrainConfig:
    """Returns `config` with `head` and `evidence` defaulting to those of the base model's head, `base_head`."""
    evidence = next((name for name in EVIDENCE if get_evidential_head_name(name) == base_head), None)
    if config.head is None and evidence and config.evidence == TrainConfig.evidence:
        config = dataclasses.replace(config, evidence=evidence)
    return config.with_defaults(head="evidential" if evidence else base_head)


def make_plan(data_source: Any, config: TrainConfig) -> TrainingPlan:
    """Reads the training split of `data_source`, loads `config.model` if set, and holds out the validation images."""
    stored_range = None if config.model is None else read_stored_data_range([make_model_spec(config)])
    source = open_source(
        data_source,
        config.data_range,
        label_column=config.label_column,
        class_names=config.classes,
        fallback_range=stored_range,
    )
    split = source.read("train")
    if split.data_range == stored_range:
        config = config.with_defaults(data_range=stored_range)
    base_model = None
    if config.model is None:
        dataset = relabel_dataset(split, config.classes) if config.classes else split
        dataset = _resize_for_built_in_network(dataset, config)
    else:
        base_model = load_base_model(config, split)
        dataset = base_model.dataset
        config = _inherit_head(config, base_model.info.head)
    config = dataclasses.replace(config, classes=resolve_class_names(config.classes, dataset.class_count))
    dataset.register_sizes([dataset.geometry])
    previously_trained_ids = get_trained_ids(base_model.info.training if base_model else None, split)
    training, validation = split_validation(dataset, config, previously_trained_ids)
    return TrainingPlan(
        config,
        resolve_source_name(os.fspath(data_source)) if isinstance(data_source, str | os.PathLike) else "",
        split,
        dataset,
        training,
        validation,
        dataset.class_count,
        base_model,
        previously_trained_ids,
        tuple(source.notes),
    )
