"""L∞ attacks for adversarial training, on images with values in [0, 1]."""

from collections.abc import Callable

import tensorflow as tf

type LossFunction = Callable[[tf.Tensor], tf.Tensor]

_EPSILON_WARMUP_FRACTION = 0.25
_FINAL_RELATIVE_STEP_SIZE = 0.15
_LOGIT_GRADIENT_MAGNITUDE = 16.0


def _compute_gradient_sign(loss_function: LossFunction, images: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        loss = loss_function(images)
    return tf.sign(tape.gradient(loss, images))


@tf.custom_gradient
def normalize_logit_gradients(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Returns `logits` `[N,K]`, and rescales each row of their gradient to a fixed largest magnitude.

    The sign of an image's gradient is unchanged. In float16, the gradient of a confident prediction would underflow.
    """

    def rescale_rows(gradient: tf.Tensor) -> tf.Tensor:
        magnitudes = tf.reduce_max(tf.abs(gradient), axis=-1, keepdims=True)
        return tf.math.divide_no_nan(gradient, magnitudes) * _LOGIT_GRADIENT_MAGNITUDE

    return tf.identity(logits), rescale_rows


def run_fgsm(loss_function: LossFunction, images: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Perturbs `images` x by the fast gradient sign method (Goodfellow et al. 2015).

    Returns:
        clip(x + `epsilon`·sign(∇`loss_function`(x)), 0, 1).
    """
    return tf.clip_by_value(images + epsilon * _compute_gradient_sign(loss_function, images), 0, 1)


def compute_warmup_epsilon(epsilon: float, progress: tf.Tensor) -> tf.Tensor:
    """Returns `epsilon`·min(1, 4·`progress`), where `progress` is the completed fraction of the run.

    Without this warmup, many networks do not learn at all.
    """
    return epsilon * tf.minimum(1.0, progress / _EPSILON_WARMUP_FRACTION)


def run_pgd(
    loss_function: LossFunction, images: tf.Tensor, epsilon: tf.Tensor, step_count: int, initial_offsets: tf.Tensor
) -> tf.Tensor:
    """Perturbs images by projected gradient descent (Madry et al. 2018).

    Args:
        loss_function: The loss to maximize, as a function of the perturbed images.
        images: The clean images.
        epsilon: Radius of the L∞ ball.
        step_count: Number of signed gradient steps. Their size decays linearly from `epsilon` to 0.15·`epsilon`.
        initial_offsets: The initial perturbation of each pixel in units of `epsilon`, in [−1, 1].

    Returns:
        The perturbed images, with gradients stopped.
    """
    lower_bounds = tf.maximum(images - epsilon, 0)
    upper_bounds = tf.minimum(images + epsilon, 1)
    step_sizes = epsilon * tf.linspace(1.0, _FINAL_RELATIVE_STEP_SIZE, step_count)

    def take_step(perturbed_images: tf.Tensor, step_size: tf.Tensor) -> tf.Tensor:
        direction = _compute_gradient_sign(loss_function, perturbed_images)
        return tf.clip_by_value(perturbed_images + step_size * direction, lower_bounds, upper_bounds)

    initial_images = tf.clip_by_value(images + epsilon * initial_offsets, lower_bounds, upper_bounds)
    return tf.stop_gradient(tf.foldl(take_step, step_sizes, initial_images, parallel_iterations=1))
