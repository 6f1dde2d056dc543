"""The compiled training step."""

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError
from tfrobust.core.heads import HEADS
from tfrobust.training.callbacks.annealing import list_progress_variables
from tfrobust.training.model_building.specification import TrainingModel
from tfrobust.training.trainer.adversarial import compute_warmup_epsilon, normalize_logit_gradients, run_fgsm, run_pgd
from tfrobust.training.trainer.batches import BatchLoader
from tfrobust.training.trainer.distribution import get_local_devices, get_strategy, is_gpu
from tfrobust.training.trainer.loss_scaling import Gradients, LossScale
from tfrobust.training.trainer.optimizers import compute_schedule_factor

type Batch = tuple[tf.Tensor, tf.Tensor]


class TrainingStep:
    """One optimizer step on all replicas, compiled with `tf.function`.

    On a single GPU it is compiled with XLA, unless a layer or an operation does not support that. The schedules are
    computed from the optimizer's `iterations` on the device, so a step needs only its batch from the host.

    Between steps, the optimizer's `learning_rate` is the peak learning rate, so callbacks can read and change it.

    Args:
        training_model: The model, compiled with its loss and optimizer.
        batch_loader: Provides the batch size and the length of the run.
        config: The resolved configuration.
        class_weights: The weight `[K]` of each class in the loss, or None.

    Attributes:
        use_schedule: Whether to scale the learning rate by `compute_schedule_factor`. It is read by the first step.
        devices: The device of each replica in this process.
        variables: The state that a checkpoint stores in addition to the model's, the optimizer's and the loss's.
    """

    def __init__(
        self,
        training_model: TrainingModel,
        batch_loader: BatchLoader,
        config: TrainConfig,
        class_weights: np.ndarray | None,
    ) -> None:
        self._training_model = training_model
        self._total_step_count = batch_loader.total_step_count
        self._config = config
        self._class_weights = class_weights
        self._loss = training_model.model.loss
        self._optimizer = training_model.model.optimizer
        self._head = HEADS[self._loss.head]
        self._strategy = get_strategy(config.strategy)
        with self._strategy.scope():
            self._loss_scale = LossScale() if config.precision == "mixed_float16" else None
        self._compiled_step: Callable[[Batch], tf.Tensor] | None = None
        self.use_schedule = True
        self.devices = get_local_devices(self._strategy, self._optimizer.learning_rate.value)
        self.variables = self._loss_scale.variables if self._loss_scale else []

    def __call__(self, batch: Batch) -> tf.Tensor:
        """Starts a step on the distributed `batch` of inputs and labels, without waiting for a GPU to finish it.

        Returns:
            The loss and the accuracy `[2]`. The loss is NaN if no loss scale gives finite gradients.
        """
        if self._compiled_step is not None:
            return self._compiled_step(batch)
        if self._supports_xla():
            self._compiled_step = tf.function(self._run_distributed_step, autograph=False, jit_compile=True)
            # A compilation error precedes any update of a variable. Any other error recurs without XLA.
            with contextlib.suppress(tf.errors.OpError):
                return self._compiled_step(batch)
        self._compiled_step = tf.function(self._run_distributed_step, autograph=False)
        return self._compiled_step(batch)

    def _supports_xla(self) -> bool:
        layers = list_layers(self._training_model.model)
        is_single_gpu = self._config.strategy == "single" and is_gpu(self.devices[0])
        return is_single_gpu and all(layer.supports_jit for layer in layers)

    def _run_distributed_step(self, batch: Batch) -> tf.Tensor:
        learning_rate = self._optimizer.learning_rate.value
        step = self._optimizer.iterations.value.read_value()
        peak_learning_rate = learning_rate.read_value()
        if self.use_schedule:
            learning_rate.assign(peak_learning_rate * compute_schedule_factor(step, self._total_step_count))
        for variable in list_progress_variables(self._training_model.model):
            variable.value.assign(tf.cast(tf.cast(step, tf.float64) / self._total_step_count, tf.float32))
        with self._training_model.configure_for_tracing(self._total_step_count):
            gradients, per_replica_metrics = self._strategy.run(self._compute_gradients, (*batch, step))
        metrics = self._strategy.reduce("SUM", per_replica_metrics, axis=None)

        def apply_gradients() -> None:
            variables = self._training_model.trainable_submodel.trainable_variables
            self._strategy.run(lambda gradients: self._optimizer.apply(gradients, variables), (gradients,))

        def skip_step() -> None:
            self._optimizer.iterations.value.assign_add(1)

        if self._loss_scale:
            has_diverged = self._loss_scale.apply_if_finite(self._strategy, gradients, apply_gradients, skip_step)
            metrics = tf.where(has_diverged, np.nan, metrics)
        else:
            apply_gradients()
        learning_rate.assign(peak_learning_rate)
        return metrics

    def _compute_gradients(self, inputs: tf.Tensor, labels: tf.Tensor, step: tf.Tensor) -> tuple[Gradients, tf.Tensor]:
        """Returns one replica's gradients, and its loss and accuracy divided by the number of replicas."""
        submodel = self._training_model.trainable_submodel
        replica_count = self._strategy.num_replicas_in_sync
        if self._config.adversarial:
            inputs = self._perturb_images(inputs, labels, step)
        sample_weights = None if self._class_weights is None else tf.gather(self._class_weights, labels)
        with tf.GradientTape() as tape:
            logits = self._training_model.compute_logits(inputs, training=True)
            # A Keras loss divides itself by the number of replicas. The layers' losses need the same scaling.
            layer_loss = sum(tf.cast(term, tf.float32) for term in submodel.losses) / replica_count
            loss = self._loss(labels, logits, sample_weights) + layer_loss
        if self._loss_scale:
            gradients = self._loss_scale.compute_gradients(tape, loss, submodel.trainable_variables)
        else:
            gradients = tape.gradient(loss, submodel.trainable_variables)
        if all(gradient is None for gradient in gradients):
            raise InputError(
                f"No weight can be updated: the model has {len(gradients)} trainable weights, and the loss has a "
                "gradient for none. Set trainable=True on the layers to train, or pass --freeze to train the "
                "classifier head."
            )
        y_pred = tf.argmax(self._head.get_class_logits(logits), axis=-1)
        return gradients, tf.stack([loss, tf.reduce_mean(tf.cast(y_pred == labels, tf.float32)) / replica_count])

    def _perturb_images(self, images: tf.Tensor, labels: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """Returns adversarial `images`: by FGSM on the training loss for one step, else by PGD on the cross-entropy."""
        config = self._config

        def compute_logits(perturbed_images: tf.Tensor) -> tf.Tensor:
            logits = tf.cast(self._training_model.compute_logits(perturbed_images, training=False), tf.float32)
            return normalize_logit_gradients(logits) if self._loss_scale else logits

        def compute_training_loss(perturbed_images: tf.Tensor) -> tf.Tensor:
            return self._loss(labels, compute_logits(perturbed_images))

        def compute_cross_entropy(perturbed_images: tf.Tensor) -> tf.Tensor:
            class_logits = self._head.get_class_logits(compute_logits(perturbed_images))
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, class_logits)

        if config.adversarial_steps == 1:
            return run_fgsm(compute_training_loss, images, config.adversarial)
        # Offsets are sampled for the global batch, so they do not depend on the number of replicas.
        seed = tf.stack([tf.cast(step, tf.int64), config.seed])
        all_offsets = tf.random.stateless_uniform([self._strategy.num_replicas_in_sync, *images.shape], seed, -1, 1)
        offsets = all_offsets[tf.distribute.get_replica_context().replica_id_in_sync_group]
        epsilon = compute_warmup_epsilon(config.adversarial, tf.cast(step + 1, tf.float32) / self._total_step_count)
        return run_pgd(compute_cross_entropy, images, epsilon, config.adversarial_steps or 0, offsets)
