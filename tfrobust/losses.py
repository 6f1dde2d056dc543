"""A Keras loss for each classifier head. All take logits, and labels as class indices or one-hot rows.

    model.compile("adam", tfrobust.losses.Evidential())
    model.fit(x, y, epochs=5, callbacks=[tfrobust.Annealing()])

Without the `Annealing` callback, annealed coefficients have their final values from the first step.
"""

from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.errors import InputError
from tfrobust.core.heads import EVIDENCE, HEADS, get_evidential_head_name
from tfrobust.core.parsers import make_choice_parser, make_float_parser

_serializable = keras.saving.register_keras_serializable("tfrobust")


def _encode_one_hot(labels: tf.Tensor, class_count: int) -> tf.Tensor:
    """Returns `labels` as one-hot rows `[N,class_count]`. Labels that already have that shape are returned as is."""
    if class_count < 2:
        raise InputError(
            f"This loss expects at least 2 class logits, but got {class_count}. For a single logit, use Sigmoid."
        )
    if labels.shape.rank == 2 and labels.shape[-1] == class_count:
        return labels
    indices = tf.cast(tf.reshape(labels, [-1]), tf.int32)
    # `tf.one_hot` encodes an out-of-range label as a row of zeros, so its class would silently never be learned.
    message = (
        f"Labels must be in the range 0 to {class_count - 1}. "
        "The model needs one logit for each class, and one more for Abstention."
    )
    is_in_range = tf.reduce_all((indices >= 0) & (indices < class_count))
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_in_range, data=[message])]):
        return tf.one_hot(indices, class_count)


def _compute_cross_entropy(labels: tf.Tensor, logits: tf.Tensor, label_smoothing: float = 0.0) -> tf.Tensor:
    """Returns the softmax cross-entropy `[N]` of `logits` `[N,K]`, for `labels` as class indices or one-hot rows."""
    targets = _encode_one_hot(labels, logits.shape[-1])
    return keras.losses.categorical_crossentropy(targets, logits, from_logits=True, label_smoothing=label_smoothing)


def _create_state_variable(value: float, name: str) -> keras.Variable:
    return keras.Variable(value, dtype="float32", trainable=False, aggregation="mean", autocast=False, name=name)


class _HeadLoss(keras.losses.Loss):
    """Base class of the losses, which compute in float32 at any model precision.

    Attributes:
        head: Key of `HEADS` that tells `check` how to interpret the logits.
        variables: State that a training checkpoint stores.
    """

    head: str

    def __init__(self, options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._options = options
        self.variables: list[keras.Variable] = []

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._options}


@_serializable
class Softmax(_HeadLoss):
    """Softmax cross-entropy with label smoothing, for logits z `[N,K]` and one-hot labels y.

        loss = −Σ t·ln softmax(z),  t = (1 − ε)·y + ε/K

    Args:
        label_smoothing: ε, in [0, 1).
        **kwargs: Arguments of `keras.losses.Loss`, such as `name` and `reduction`.

    Raises:
        InputError: If `label_smoothing` is out of range.

    Example:
        >>> round(float(Softmax(0.1)(tf.constant([0]), tf.constant([[2.0, 0, -1]]))), 4)
        0.3365

    References:
        Szegedy et al., 2016. Rethinking the Inception Architecture for Computer Vision.
    """

    head = "softmax"

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__({"label_smoothing": label_smoothing}, **kwargs)
        self.label_smoothing = make_float_parser(0, below=1)(label_smoothing)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """Returns the loss `[N]` of the logits `y_pred` `[N,K]` for the labels `y_true`."""
        return _compute_cross_entropy(y_true, y_pred, self.label_smoothing)


@_serializable
class Sigmoid(_HeadLoss):
    """One-vs-rest binary cross-entropy with label smoothing, for logits z `[N,K]` and one-hot labels y.

        loss = −(1/K)·Σ t·ln sigmoid(z) + (1 − t)·ln(1 − sigmoid(z)),  t = (1 − ε)·y + ε/2

    The loss is a mean over the classes, so variational layers need a `kl_weight` K times smaller than with `Softmax`.
    A single logit scores class 1 against class 0.

    Args:
        label_smoothing: ε, in [0, 1).
        **kwargs: Arguments of `keras.losses.Loss`, such as `name` and `reduction`.

    Raises:
        InputError: If `label_smoothing` is out of range.

    Example:
        >>> round(float(Sigmoid()(tf.constant([0]), tf.constant([[2.0, 0, -1]]))), 4)
        0.3778

    References:
        Szegedy et al., 2016. Rethinking the Inception Architecture for Computer Vision.
    """

    head = "sigmoid"

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__({"label_smoothing": label_smoothing}, **kwargs)
        self.label_smoothing = make_float_parser(0, below=1)(label_smoothing)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """Returns the loss `[N]` of the logits `y_pred` `[N,K]` for the labels `y_true`."""
        logit_count = y_pred.shape[-1]
        targets = tf.reshape(y_true, [-1, 1]) if logit_count == 1 else _encode_one_hot(y_true, logit_count)
        return keras.losses.binary_crossentropy(targets, y_pred, from_logits=True, label_smoothing=self.label_smoothing)


def _compute_log_loss(alpha: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the negative log marginal likelihood of one-hot `targets` under Dir(`alpha`)."""
    return tf.math.log(tf.reduce_sum(alpha, -1)) - tf.reduce_sum(targets * tf.math.log(alpha), -1)


def _compute_digamma_loss(alpha: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the expected cross-entropy of one-hot `targets` under Dir(`alpha`)."""
    return tf.math.digamma(tf.reduce_sum(alpha, -1)) - tf.reduce_sum(targets * tf.math.digamma(alpha), -1)


def _compute_squared_loss(alpha: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the expected squared error of one-hot `targets` under Dir(`alpha`)."""
    strength = tf.reduce_sum(alpha, axis=-1, keepdims=True)
    mean = alpha / strength
    return tf.reduce_sum(tf.square(targets - mean) + mean * (1 - mean) / (strength + 1), axis=-1)


_EVIDENTIAL_DATA_LOSSES = {"log": _compute_log_loss, "digamma": _compute_digamma_loss, "squared": _compute_squared_loss}


@_serializable
class Evidential(_HeadLoss):
    """The loss of evidential deep learning, in which logits z `[N,K]` parameterize a Dirichlet distribution.

        α = evidence(z) + 1,  S = Σα,  p = α/S
        loss = data_loss(α, y) + λ·KL(Dir(α̃) ‖ Dir(1))

    y is the one-hot label of the true class c, and α̃ is α with α_c set to 1. With the `Annealing` callback, λ
    increases linearly from 0 over the run.

    Args:
        loss: The data loss: `"log"` for ln S − ln α_c, `"digamma"` for ψ(S) − ψ(α_c), or `"squared"` for
            Σ (y − p)² + p·(1 − p)/(S + 1).
        evidence: `"exp"` (bounded), `"softplus"` or `"relu"`. ReLU has no gradient where the true logit is negative.
        kl_weight: Final value of λ. The paper's value of 1 stalls training with many classes.
        **kwargs: Arguments of `keras.losses.Loss`, such as `name` and `reduction`.

    Raises:
        InputError: If `loss` or `evidence` is unknown, or `kl_weight` is negative.

    Example:
        >>> round(float(Evidential(evidence="relu", kl_weight=0)(tf.constant([0]), tf.constant([[4.0, 1, -2]]))), 4)
        0.47

    References:
        Sensoy, Kaplan and Kandemir, 2018. Evidential Deep Learning to Quantify Classification Uncertainty.
    """

    def __init__(self, loss: str = "log", evidence: str = "exp", kl_weight: float = 0.1, **kwargs: Any) -> None:
        super().__init__({"loss": loss, "evidence": evidence, "kl_weight": kl_weight}, **kwargs)
        import tensorflow_probability as tfp

        self._dirichlet_class = tfp.distributions.Dirichlet
        self._compute_data_loss = _EVIDENTIAL_DATA_LOSSES[make_choice_parser(_EVIDENTIAL_DATA_LOSSES)(loss)]
        self._compute_evidence = EVIDENCE[make_choice_parser(EVIDENCE)(evidence)]
        self.head = get_evidential_head_name(evidence)
        self.kl_weight = make_float_parser(0)(kl_weight)
        self.progress = _create_state_variable(1.0, "progress")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """Returns the loss `[N]` of the logits `y_pred` `[N,K]` for the labels `y_true`."""
        targets = _encode_one_hot(y_true, y_pred.shape[-1])
        alpha = self._compute_evidence(y_pred, keras.ops) + 1
        # The KL divergence is a small difference of large log-gamma terms, which float32 cannot resolve.
        misleading_alpha = tf.cast(targets + (1 - targets) * alpha, tf.float64)
        uniform_prior = self._dirichlet_class(tf.ones(targets.shape[-1], tf.float64))
        kl_divergence = self._dirichlet_class(misleading_alpha).kl_divergence(uniform_prior)
        regularization = self.kl_weight * self.progress * tf.cast(tf.maximum(kl_divergence, 0), tf.float32)
        return self._compute_data_loss(alpha, targets) + regularization


@_serializable
class Abstention(_HeadLoss):
    """The loss of the deep abstaining classifier, for logits `[N,K+1]` whose last column means abstention.

        loss = q·h − α·ln q

    q is the probability of not abstaining, and h is the cross-entropy over the K classes. With the `Annealing`
    callback, the run starts with a warmup on the cross-entropy over all K + 1 logits. α then increases linearly to
    `penalty`, from 1/64 of the moving average of q·h during the warmup.

    Args:
        penalty: Final value of α. At 1 or more, the model almost never abstains.
        warmup: Fraction of the run before abstention can reduce the loss, in [0, 1).
        **kwargs: Arguments of `keras.losses.Loss`, such as `name` and `reduction`.

    Raises:
        InputError: If `penalty` is negative or `warmup` is out of range.

    Example:
        >>> round(float(Abstention(0.5)(tf.constant([0]), tf.constant([[2.0, 0, -1, 1]]))), 4)
        0.2648

    References:
        Thulasidasan et al., 2019. Combating Label Noise in Deep Learning Using Abstention.
    """

    head = "abstain"

    def __init__(self, penalty: float = 0.5, warmup: float = 0.4, **kwargs: Any) -> None:
        super().__init__({"penalty": penalty, "warmup": warmup}, **kwargs)
        self.penalty = make_float_parser(0)(penalty)
        self.warmup = make_float_parser(0, below=1)(warmup)
        self.progress = _create_state_variable(1.0, "progress")
        self.running_mean = _create_state_variable(0.0, "running_mean")
        self.variables = [self.running_mean]

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """Returns the loss `[N]` of the logits `y_pred` `[N,K+1]` for the labels `y_true`."""
        class_logits = HEADS[self.head].get_class_logits(y_pred)
        cross_entropy = _compute_cross_entropy(y_true, class_logits)
        log_acceptance = tf.reduce_logsumexp(class_logits, axis=-1) - tf.reduce_logsumexp(y_pred, axis=-1)
        weighted_cross_entropy = tf.exp(log_acceptance) * cross_entropy
        is_warmup = self.progress < self.warmup
        running_mean = tf.convert_to_tensor(self.running_mean)
        updated_mean = 0.95 * running_mean + 0.05 * tf.reduce_mean(weighted_cross_entropy)
        self.running_mean.assign(tf.where(is_warmup, updated_mean, running_mean))
        ramp_fraction = (self.progress - self.warmup) / (1 - self.warmup)
        alpha = (1 - ramp_fraction) * running_mean / 64 + ramp_fraction * self.penalty
        return tf.where(is_warmup, cross_entropy - log_acceptance, weighted_cross_entropy - alpha * log_acceptance)


def get_head_from_config(config: dict[str, Any]) -> str | None:
    """Returns the head name of the serialized loss `config`, or None if the loss is not from this module."""
    loss_class = keras.saving.get_custom_objects().get(str(config.get("registered_name")))
    if loss_class is Evidential:
        return get_evidential_head_name(make_choice_parser(EVIDENCE)(config["config"]["evidence"]))
    return getattr(loss_class, "head", None)
