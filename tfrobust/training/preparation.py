"""The steps of a training run between planning and fitting."""

import dataclasses
import os

from tfrobust.config.train import TrainConfig
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source
from tfrobust.storage.files import StrPath
from tfrobust.training.backbone_features import build_feature_function, compute_features
from tfrobust.training.model_building.specification import ModelSpecification
from tfrobust.training.plan import TrainingPlan
from tfrobust.training.trainer.batches import Inputs
from tfrobust.training.trainer.distribution import detect_fastest_precision, get_strategy, sum_over_replicas

_CHUNK_SIZE = 256


def resolve_precision(config: TrainConfig) -> TrainConfig:
    """Returns `config` with the precision "auto" replaced by the fastest one, or by float32 if the replicas differ.

    The layers of a user's model may not support 16 bits, so with `config.model` it resolves to float32.
    """
    if config.precision != "auto":
        return config
    strategy = get_strategy(config.strategy)
    local_precision = detect_fastest_precision() if config.model is None else "float32"
    for precision in ("mixed_bfloat16", "mixed_float16"):
        if sum_over_replicas(strategy, local_precision == precision) == strategy.num_replicas_in_sync:
            return dataclasses.replace(config, precision=precision)
    return dataclasses.replace(config, precision="float32")


def compute_image_ids(dataset: ImageDataset, *, quiet: bool) -> None:
    """Computes and caches the ids of `dataset`. That decodes every file, so a corrupt one fails before training."""
    with track_progress("Reading images", len(dataset), quiet=quiet) as advance_progress:
        for chunk in dataset.iterate_chunks(_CHUNK_SIZE):
            advance_progress(len(chunk.ids))


def find_test_source(dataset: StrPath, config: TrainConfig) -> str | None:
    """Returns `dataset` as text if it has a test or validation split to check the model on, or else None."""
    splits = open_source(dataset, label_column=config.label_column, class_names=config.classes).splits
    return os.fspath(dataset) if {"test", "validation"} & set(splits) else None


def prepare_inputs(plan: TrainingPlan, specification: ModelSpecification, *, quiet: bool) -> tuple[Inputs, Inputs]:
    """Returns the training and validation inputs of `plan`: images, or the features of a frozen backbone."""
    if plan.base_model is None or not plan.config.reuses_features:
        return plan.training, plan.validation
    feature_function = build_feature_function(specification, plan.training.shape)
    batch_size = plan.base_model.info.batch_size
    training_features = compute_features(feature_function, plan.training, batch_size, quiet=quiet)
    return training_features, compute_features(feature_function, plan.validation, batch_size, quiet=True)
