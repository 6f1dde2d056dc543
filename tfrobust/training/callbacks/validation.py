"""The callback that logs `val_loss` and `val_accuracy`."""

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.heads import HEADS
from tfrobust.core.runtime.prefetch import prefetch_map
from tfrobust.training.model_building.specification import TrainingModel
from tfrobust.training.trainer.batches import Inputs

_MAX_SMALL_INPUT_SIZE = 64 * 64 * 3
_SMALL_INPUT_BATCH_SIZE = 256


class ValidationCallback(keras.callbacks.Callback):
    """Evaluates the model on the validation set after each epoch, without augmentation or weight sampling.

    Args:
        training_model: The model that is being trained.
        inputs: The validation set.
        loss: A separate instance of the training loss. It is not annealed, so its values are comparable between
            epochs. It excludes the layers' KL terms, regularizers and class weights.
        batch_size: The per-replica training batch size, which is known to fit in memory. Small inputs use a larger one.
    """

    def __init__(self, training_model: TrainingModel, inputs: Inputs, loss: keras.losses.Loss, batch_size: int) -> None:
        super().__init__()
        self._inputs = inputs
        self._loss = loss
        [first_input] = inputs.read(slice(1))
        self._batch_size = _SMALL_INPUT_BATCH_SIZE if first_input.size <= _MAX_SMALL_INPUT_SIZE else batch_size
        compute_logits = tf.function(
            lambda batch: training_model.compute_logits(batch, training=False), autograph=False
        )
        self._compute_logits = compute_logits.get_concrete_function(tf.TensorSpec([None, *first_input.shape]))

    def evaluate(self) -> tuple[float, np.ndarray]:
        """Returns the mean loss and the predicted classes `[N]` for the current weights."""
        labels = self._inputs.y_true
        total_loss = 0.0
        y_pred = np.empty(len(labels), int)
        batch_slices = [slice(start, start + self._batch_size) for start in range(0, len(labels), self._batch_size)]
        for batch_slice, batch in zip(batch_slices, prefetch_map(self._inputs.read, batch_slices), strict=True):
            logits = self._compute_logits(tf.constant(batch)).numpy()
            total_loss += float(self._loss(labels[batch_slice], logits)) * len(batch)
            y_pred[batch_slice] = HEADS[self._loss.head].get_class_logits(logits).argmax(axis=1)
        return total_loss / len(labels), y_pred

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        """Adds the validation metrics to `logs`."""
        if logs is not None:
            loss, y_pred = self.evaluate()
            logs.update(val_loss=loss, val_accuracy=float(np.mean(y_pred == self._inputs.y_true)))
