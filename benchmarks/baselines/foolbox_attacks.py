"""Foolbox's minimum-norm attacks on a compiled model, with hyperparameters tuned to that model."""

import dataclasses
import itertools

import foolbox
import keras
import numpy as np
import tensorflow as tf

_NORM_ORDERS = {"l2": 2, "linf": np.inf}
_CANDIDATE_STEP_COUNTS = (5, 10, 15, 20, 25, 30, 40, 50)
_MAX_RELATIVE_MEDIAN = 1.05


@dataclasses.dataclass(frozen=True)
class AttackConfig:
    """DDN for L2 or FMN for L∞: the minimum-norm attacks of Foolbox that found the smallest perturbations.

    Attributes:
        norm: `"l2"` or `"linf"`.
        step_count: Number of steps.
        initial_size: DDN's `init_epsilon` or FMN's `max_stepsize`. Foolbox's default is 1 for both.
    """

    norm: str
    step_count: int
    initial_size: float = 1.0

    def __str__(self) -> str:
        return f"{'DDN' if self.norm == 'l2' else 'FMN'} at {self.step_count} steps from {self.initial_size:.2g}"


class FoolboxAttacker:
    """Attacks a Keras `model` with pixel range 0:`max_pixel_value`. The model's final softmax is removed in place."""

    def __init__(self, model: keras.Model, max_pixel_value: float = 1.0, batch_size: int = 256) -> None:
        model.trainable = False
        if getattr(model.layers[-1], "activation", None) is keras.activations.softmax:
            model.layers[-1].activation = keras.activations.linear
        signature = [tf.TensorSpec([None, *model.input_shape[1:]])]
        self.compute_logits = tf.function(
            lambda images: model(images * max_pixel_value, training=False), signature, autograph=False
        )
        self._model = foolbox.TensorFlowModel(self.compute_logits, bounds=(0, 1))
        self._batch_size = batch_size

    def compute_radii(self, config: AttackConfig, images: np.ndarray) -> np.ndarray:
        """Returns the perturbation norm for each of `images` in [0, 1], or infinity where the attack fails."""
        attack: foolbox.attacks.Attack
        if config.norm == "l2":
            attack = foolbox.attacks.DDNAttack(steps=config.step_count, init_epsilon=config.initial_size)
        else:
            attack = foolbox.attacks.LInfFMNAttack(steps=config.step_count, max_stepsize=config.initial_size)
        radii = []
        for start in range(0, len(images), self._batch_size):
            batch = tf.constant(images[start : start + self._batch_size])
            y_pred = tf.argmax(self.compute_logits(batch), axis=1)
            perturbed_batch, _, is_successful = attack(self._model, batch, y_pred, epsilons=None)
            perturbations = (perturbed_batch - batch).numpy().reshape(len(batch), -1)
            norms = np.linalg.norm(perturbations, _NORM_ORDERS[config.norm], axis=1)
            radii.append(np.where(is_successful.numpy(), norms, np.inf))
        return np.concatenate(radii)

    def tune_attacks(self, images: np.ndarray, max_step_count: int = 100) -> dict[str, AttackConfig]:
        """Returns for each norm the shortest attack with a median on `images` within 5% of that at `max_step_count`.

        The candidates for `initial_size` are 1 and the model's median L2 radius. Tuning also traces the model.
        """

        def compute_median(config: AttackConfig) -> float:
            return float(np.median(self.compute_radii(config, images)))

        default_l2_config = AttackConfig("l2", max_step_count)
        l2_median = compute_median(default_l2_config)
        tuned_configs = {}
        for norm in _NORM_ORDERS:
            long_configs = [AttackConfig(norm, max_step_count, initial_size) for initial_size in (1.0, l2_median)]
            medians = {
                config: l2_median if config == default_l2_config else compute_median(config) for config in long_configs
            }
            best_config = min(medians, key=medians.__getitem__)
            short_configs = (
                AttackConfig(norm, step_count, initial_size)
                for step_count, initial_size in itertools.product(_CANDIDATE_STEP_COUNTS, (l2_median, 1.0))
                if step_count < max_step_count
            )
            max_median = _MAX_RELATIVE_MEDIAN * medians[best_config]
            tuned_configs[norm] = next(
                (config for config in short_configs if compute_median(config) <= max_median), best_config
            )
        return tuned_configs
