"""Trains a model specification on images or on precomputed features."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from tfrobust import losses
from tfrobust.config.train import TrainConfig
from tfrobust.config.training_choices import OBJECTIVES
from tfrobust.storage.output_directory import OutputDirectory
from tfrobust.training.augmentation import Augmentation
from tfrobust.training.callbacks.validation import ValidationCallback
from tfrobust.training.model_building.cloning import copy_weights
from tfrobust.training.model_building.specification import ModelSpecification, TrainingModel
from tfrobust.training.trainer.batches import BatchLoader, Inputs
from tfrobust.training.trainer.checkpoints import Checkpoint
from tfrobust.training.trainer.distribution import get_strategy
from tfrobust.training.trainer.loop import TrainingLoop
from tfrobust.training.trainer.optimizers import compile_model


class FitResult(NamedTuple):
    """The `logs` of each epoch, and the predictions `y_pred` `[N]` of the final weights for the validation set."""

    logs: list[dict[str, float]]
    y_pred: np.ndarray

    def to_history(self) -> keras.callbacks.History:
        """Returns the logs as `model.fit` does. A metric is NaN in the epochs that did not log it."""
        history = keras.callbacks.History()
        history.epoch = list(range(len(self.logs)))
        metric_names = dict.fromkeys(name for logs in self.logs for name in logs)
        history.history = {name: [logs.get(name, np.nan) for logs in self.logs] for name in metric_names}
        return history


def make_loss(config: TrainConfig) -> keras.losses.Loss:
    """Returns a new loss for `config.head`. Its `head` attribute is the corresponding key of `core.heads.HEADS`."""
    objective = OBJECTIVES[str(config.head)]
    return getattr(losses, objective.loss)(**objective.get_loss_arguments(config))


def fit(
    specification: ModelSpecification,
    training: Inputs,
    validation: Inputs,
    config: TrainConfig,
    *,
    augmentation: Augmentation | None = None,
    class_weights: np.ndarray | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    checkpoint: Checkpoint | None = None,
    output_directory: OutputDirectory | None = None,
    quiet: bool = True,
) -> FitResult:
    """Trains a clone of `specification.model`, and copies the trained weights back to that model.

    Args:
        specification: The model with its initial weights.
        training: The training set.
        validation: The validation set, which is evaluated after each epoch.
        config: The resolved configuration.
        augmentation: Applied to each training batch. None applies none.
        class_weights: The weight `[K]` of each class in the training loss. None weights all classes equally.
        callbacks: Keras callbacks. Their logs include the validation metrics.
        checkpoint: The checkpoint to resume from.
        output_directory: The directory for checkpoints. None writes none.
        quiet: Whether to suppress progress output.

    Raises:
        DivergenceError: If the loss or a variable becomes NaN or infinite.
    """
    strategy = get_strategy(config.strategy)
    batch_loader = BatchLoader(training, augmentation or Augmentation(), config, strategy.num_replicas_in_sync)
    with strategy.scope():
        training_model = TrainingModel(specification, config)
        compile_model(training_model.model, make_loss(config), config, specification.new_layer_names)
    validation_callback = ValidationCallback(
        training_model, validation, make_loss(config), batch_loader.per_replica_batch_size
    )
    checkpoint = checkpoint or Checkpoint({})
    loop = TrainingLoop(training_model, batch_loader, config, class_weights, checkpoint, output_directory)
    logs = loop.run([validation_callback, *callbacks], quiet=quiet)
    copy_weights(training_model.model, specification.model)
    # The predictions are recomputed because a callback may have restored the weights of an earlier epoch.
    return FitResult(logs, validation_callback.evaluate()[1])
