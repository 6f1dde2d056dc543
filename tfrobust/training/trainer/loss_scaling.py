"""Dynamic loss scaling, which keeps small gradients from underflowing in float16 (Micikevicius et al. 2018)."""

from collections.abc import Callable, Sequence

import tensorflow as tf

type Gradients = Sequence[tf.Tensor | None]

# Lower than Keras's 2¹⁵, because a short run cannot afford to skip its first steps.
_INITIAL_SCALE = 2.0**12
_GROWTH_INTERVAL_STEPS = 500
# Gradients that are not finite even at this scale are not an overflow of float16.
_MIN_SCALE = 2.0**-14
_MAX_SCALE = 2.0**24


class LossScale:
    """A factor of the loss that halves after a step with non-finite gradients, and doubles after 500 finite steps.

    Unlike `keras.optimizers.LossScaleOptimizer`, it does not wrap the optimizer, so a model that a callback saves
    loads with a standard one. Create it in the scope of the distribution strategy.

    Attributes:
        variables: The scale and the number of steps since it changed, which a checkpoint stores.
    """

    def __init__(self) -> None:
        self._scale = tf.Variable(_INITIAL_SCALE, trainable=False, name="loss_scale")
        self._finite_step_count = tf.Variable(0, trainable=False, dtype=tf.int64, name="finite_step_count")
        self.variables = [self._scale, self._finite_step_count]

    def compute_gradients(self, tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[tf.Variable]) -> Gradients:
        """Returns the gradients of `loss` for `variables`, backpropagated at the current scale and divided by it."""
        scale = self._scale.read_value()
        gradients = tape.gradient(loss, variables, output_gradients=scale)
        return [None if gradient is None else tf.convert_to_tensor(gradient) / scale for gradient in gradients]

    def apply_if_finite(
        self,
        strategy: tf.distribute.Strategy,
        gradients: Gradients,
        apply_gradients: Callable[[], None],
        skip_step: Callable[[], None],
    ) -> tf.Tensor:
        """Calls `apply_gradients` if every replica's `gradients` are finite, else `skip_step`, and adapts the scale.

        It must be called in the cross-replica context of `strategy`.

        Returns:
            Whether training has diverged, because the gradients are not finite at the minimum scale.
        """
        is_finite = strategy.reduce("SUM", strategy.run(_count_non_finite_gradients, (gradients,)), axis=None) == 0
        tf.cond(is_finite, apply_gradients, skip_step)
        scale = self._scale.read_value()
        finite_step_count = tf.where(is_finite, (self._finite_step_count + 1) % _GROWTH_INTERVAL_STEPS, 0)
        factor = tf.where(is_finite, tf.where(finite_step_count == 0, 2.0, 1.0), 0.5)
        self._scale.assign(tf.clip_by_value(scale * factor, _MIN_SCALE, _MAX_SCALE))
        self._finite_step_count.assign(finite_step_count)
        return scale * factor < _MIN_SCALE


def _count_non_finite_gradients(gradients: Gradients) -> tf.Tensor:
    is_finite = [tf.reduce_all(tf.math.is_finite(gradient)) for gradient in gradients if gradient is not None]
    return tf.reduce_sum(1 - tf.cast(tf.stack(is_finite), tf.float32))
