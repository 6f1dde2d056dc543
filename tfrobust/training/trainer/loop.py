"""The training loop for all networks, layer families, heads and distribution strategies."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Generator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import DivergenceError, InputError
from tfrobust.core.runtime.prefetch import prefetch_map
from tfrobust.core.runtime.progress import log_progress, track_progress
from tfrobust.storage.output_directory import OutputDirectory
from tfrobust.training.model_building.specification import TrainingModel
from tfrobust.training.trainer.batches import BatchLoader
from tfrobust.training.trainer.checkpoints import CHECKPOINT_FILE, Checkpoint
from tfrobust.training.trainer.distribution import get_local_replica_ids, get_strategy, sum_over_replicas
from tfrobust.training.trainer.step import Batch, TrainingStep

_PRINTED_METRICS = ("loss", "accuracy", "val_loss", "val_accuracy", "coverage_cv")
# Reading a step's metrics waits for the device, so they are read together for up to this many steps.
_MAX_PENDING_STEP_COUNT = 64
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")


def _has_batch_hook(callback: keras.callbacks.Callback) -> bool:
    """Returns whether the class of `callback`, or the instance itself, overrides a method that runs for each batch."""
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(keras.callbacks.Callback, name)
        for name in _BATCH_HOOKS
    )


class TrainingLoop:
    """Trains a compiled model, calls standard Keras callbacks, and writes checkpoints.

    Args:
        training_model: The model, compiled with its loss and optimizer.
        batch_loader: The source of training batches.
        config: The resolved configuration.
        class_weights: The weight `[K]` of each class in the loss, or None.
        checkpoint: The state to start from. For a new run it has no variable values.
        output_directory: The directory for checkpoints. None writes none.

    Raises:
        InputError: If the workers start from different steps.
    """

    def __init__(
        self,
        training_model: TrainingModel,
        batch_loader: BatchLoader,
        config: TrainConfig,
        class_weights: np.ndarray | None,
        checkpoint: Checkpoint,
        output_directory: OutputDirectory | None,
    ) -> None:
        self._training_model = training_model
        self._batch_loader = batch_loader
        self._config = config
        self._output_directory = output_directory
        self._model = training_model.model
        self._strategy = get_strategy(config.strategy)
        self._train_step = TrainingStep(training_model, batch_loader, config, class_weights)
        self._pending_metrics: list[tf.Tensor] = []
        # Checkpoints store the values in this order.
        self._variables = [
            *training_model.trainable_submodel.variables,
            *self._model.optimizer.variables,
            *self._model.loss.variables,
            *self._train_step.variables,
        ]
        self._progress = checkpoint.progress
        if checkpoint.values:
            self._restore_variables(checkpoint)
        self._checkpoint_template = dataclasses.replace(checkpoint, values=[])
        step = self._progress.step
        if sum_over_replicas(self._strategy, step) != step * self._strategy.num_replicas_in_sync:
            raise InputError("The workers found different checkpoints. To resume, --out must be a shared directory.")

    def _restore_variables(self, checkpoint: Checkpoint) -> None:
        learning_rate = self._model.optimizer.learning_rate
        variables = [
            variable for variable in self._variables if checkpoint.has_learning_rate or variable is not learning_rate
        ]
        values = list(checkpoint.values)
        if len(values) != len(variables):
            # A format 2 checkpoint can have a different set of trainable layers. The optimizer's moments, which follow
            # its `iterations` and `learning_rate`, are then reset.
            first_moment_index = len(self._training_model.trainable_submodel.variables) + 2
            for items in (variables, values):
                del items[first_moment_index : len(items) - len(self._model.loss.variables)]
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def _save_checkpoint(self) -> None:
        self._record_pending_steps()
        values = [variable.numpy() for variable in self._variables]
        if not all(np.isfinite(value).all() for value in values):
            raise self._make_divergence_error()
        if self._output_directory:
            checkpoint = dataclasses.replace(self._checkpoint_template, progress=self._progress, values=values)
            checkpoint.write(self._output_directory)
        self._last_checkpoint_time = time.monotonic()

    def _make_divergence_error(self) -> DivergenceError:
        message = (
            f"Training diverged: the loss or a weight is NaN or infinite at step {self._progress.step + 1} of "
            f"{self._batch_loader.total_step_count}."
        )
        if self._output_directory:
            message += f" The last finite checkpoint is {self._output_directory.path / CHECKPOINT_FILE}."
        alternative = " or --precision=float32" if self._config.precision == "mixed_float16" else ""
        return DivergenceError(
            f"{message}\nRetry with a lower --learning_rate{alternative}, and --overwrite or another --out."
        )

    def _iterate_remaining_batches(self) -> Generator[Batch]:
        """Yields the distributed batch of each remaining step, which a thread pool prefetches to the devices."""
        devices = dict(zip(get_local_replica_ids(self._strategy), self._train_step.devices, strict=True))

        def load_shard(step: int, replica_id: int) -> Batch:
            inputs, labels = self._batch_loader.load_shard(step, replica_id)
            with tf.device(devices[replica_id]):
                return tf.identity(tf.constant(inputs)), tf.identity(tf.constant(labels))

        def load_shards(step: int) -> dict[int, Batch]:
            return {replica_id: load_shard(step, replica_id) for replica_id in devices}

        for shards in prefetch_map(load_shards, range(self._progress.step, self._batch_loader.total_step_count)):
            yield self._strategy.experimental_distribute_values_from_function(
                lambda context, shards=shards: shards[context.replica_id_in_sync_group]
            )

    def run(self, callbacks: Sequence[keras.callbacks.Callback], *, quiet: bool) -> list[dict[str, float]]:
        """Runs the remaining steps with `callbacks`, and returns the logs of each epoch, including restored ones.

        Raises:
            DivergenceError: If the loss or a variable becomes NaN or infinite.
        """
        model = self._model
        progress = self._progress
        steps_per_epoch = self._batch_loader.steps_per_epoch
        epoch_count = self._batch_loader.epoch_count
        total_step_count = self._batch_loader.total_step_count
        if progress.step and not quiet:
            log_progress(f"Resuming at step {progress.step} of {total_step_count}.")
        self._save_checkpoint()
        log_recorder = _EpochLogRecorder()
        callback_list = keras.callbacks.CallbackList(
            [*callbacks, log_recorder], model=model, epochs=epoch_count, steps=steps_per_epoch, verbose=0
        )
        model.stop_training = False
        callback_list.on_train_begin()
        self._train_step.use_schedule = not any(
            isinstance(callback, keras.callbacks.LearningRateScheduler) for callback in callbacks
        )
        has_batch_hooks = any(map(_has_batch_hook, callback_list.callbacks))
        with (
            track_progress("Training", total_step_count, completed=progress.step, quiet=quiet) as advance,
            contextlib.closing(self._iterate_remaining_batches()) as batches,
        ):
            for epoch in range(len(progress.history), epoch_count):
                callback_list.on_epoch_begin(epoch)
                for batch_index in range(progress.step - epoch * steps_per_epoch, steps_per_epoch):
                    callback_list.on_train_batch_begin(batch_index)
                    self._pending_metrics.append(self._train_step(next(batches)))
                    if has_batch_hooks or len(self._pending_metrics) == _MAX_PENDING_STEP_COUNT:
                        self._record_pending_steps()
                    if has_batch_hooks:
                        callback_list.on_train_batch_end(batch_index, self._get_running_means(epoch))
                    advance(1)
                    if time.monotonic() - self._last_checkpoint_time >= self._config.checkpoint_seconds:
                        self._save_checkpoint()
                    if model.stop_training:
                        break
                self._record_pending_steps()
                callback_list.on_epoch_end(epoch, self._get_running_means(epoch))
                logs = log_recorder.logs
                progress.history.append({name: float(value) for name, value in logs.items() if np.ndim(value) == 0})
                progress.sums = [0.0, 0.0]
                if not quiet:
                    metrics = ", ".join(f"{name} {logs[name]:.4f}" for name in _PRINTED_METRICS if name in logs)
                    log_progress(f"Epoch {epoch + 1}/{epoch_count}: {metrics}")
                if model.stop_training:
                    break
                self._save_checkpoint()
        callback_list.on_train_end(log_recorder.logs)
        return progress.history

    def _record_pending_steps(self) -> None:
        """Waits for the steps that have been started, and adds them to the progress up to the first that diverged."""
        if not self._pending_metrics:
            return
        metrics = tf.stack(self._pending_metrics) if len(self._pending_metrics) > 1 else self._pending_metrics[0]
        self._pending_metrics = []
        for loss, accuracy in metrics.numpy().reshape(-1, 2).tolist():
            if not math.isfinite(loss):
                raise self._make_divergence_error()
            loss_sum, accuracy_sum = self._progress.sums
            self._progress.step += 1
            self._progress.sums = [loss_sum + loss, accuracy_sum + accuracy]

    def _get_running_means(self, epoch: int) -> dict[str, float]:
        """Returns the mean loss and accuracy over the completed steps of `epoch`."""
        loss_sum, accuracy_sum = self._progress.sums
        step_count = self._progress.step - epoch * self._batch_loader.steps_per_epoch
        return {"loss": loss_sum / step_count, "accuracy": accuracy_sum / step_count}


class _EpochLogRecorder(keras.callbacks.Callback):
    """Stores the logs of the latest epoch. As the last callback, it receives the entries that the others add."""

    def __init__(self) -> None:
        super().__init__()
        self.logs: dict[str, float] = {}

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self.logs = dict(logs or {})
