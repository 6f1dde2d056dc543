"""Variational Keras 3 layers: sparse variational dropout and Flipout, dense and convolutional.

In training, each layer adds `kl_weight`·KL/`train_size` to the model's losses, so the objective is the same at any
batch size and on any number of replicas:

    tfrobust.layers.SparseDense(10, train_size=len(x))

The `tfrobust.Annealing` callback ramps the KL weight up from 0. In inference the layers are deterministic.
"""

from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.parsers import make_choice_parser, make_float_parser, make_integer_parser

_serializable = keras.saving.register_keras_serializable("tfrobust")
_EPSILON = 1e-8
_LOG_ALPHA_PRUNING_THRESHOLD = 3.0


class VariationalLayer(keras.layers.Layer):
    """Base class of the layers that learn a factorized Gaussian posterior over their kernel.

    A concrete layer inherits its posterior (`compute_kl_divergence`, `compute_inference_kernel`, `sample_outputs`) from
    `SparseLayer` or `FlipoutLayer`, and its linear operation from a dense or convolutional base class.

    Args:
        train_size: Number of training examples, by which the KL divergence is divided.
        kl_weight: Final weight of KL/`train_size` in the loss.
        activation: Activation function, or its name. None applies no activation.
        use_bias: Whether the layer adds a bias vector. The bias is deterministic.
        kernel_initializer: Initializer of the posterior mean.
        seed: Seed of the training noise.
        **kwargs: Arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Attributes:
        kernel: Posterior mean of each weight.
        spread: Unconstrained parameter of each weight's posterior scale.
        progress: Completed fraction of the training run, set by `tfrobust.Annealing`. It is 1 without that callback.

    Raises:
        InputError: If `train_size` is less than 1 or `kl_weight` is negative.
    """

    spread_name: str
    initial_spread: float

    def __init__(
        self,
        *,
        train_size: int,
        kl_weight: float = 1.0,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.train_size = make_integer_parser(1)(train_size)
        self.kl_weight = make_float_parser(0)(kl_weight)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.seed = seed
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.seed_generator = keras.random.SeedGenerator(seed)

    def build(self, input_shape: tuple[int, ...]) -> None:
        """Creates the weights for inputs of `input_shape`."""
        shape = self.get_kernel_shape(input_shape[-1])
        spread_initializer = keras.initializers.Constant(self.initial_spread)
        self.kernel = self.add_weight(shape=shape, initializer=self.kernel_initializer, autocast=False, name="kernel")
        self.spread = self.add_weight(
            shape=shape, initializer=spread_initializer, autocast=False, name=self.spread_name
        )
        if self.use_bias:
            self.bias = self.add_weight(shape=shape[-1:], initializer="zeros", name="bias")
        self.progress = self.add_weight(shape=(), initializer="ones", trainable=False, autocast=False, name="progress")

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Applies the layer to `inputs`. If `training` is true, samples the weights and adds the KL term."""
        if training:
            # The ramp ends halfway through the run, so that the posterior converges under the final weight.
            annealed_weight = self.kl_weight * tf.minimum(2 * self.progress, 1)
            self.add_loss(annealed_weight * self.compute_kl_divergence() / self.train_size)
        return self.forward(inputs, noisy=training)

    def forward(self, inputs: tf.Tensor, *, noisy: bool) -> tf.Tensor:
        """Applies the layer to `inputs` without adding a loss. Samples the weights if `noisy` is true."""
        outputs = self.sample_outputs(inputs) if noisy else self._apply_kernel(inputs, self.compute_inference_kernel())
        return self.activation(tf.nn.bias_add(outputs, self.bias) if self.use_bias else outputs)

    def _apply_kernel(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Applies the linear operation with `kernel` cast to the dtype of `inputs`."""
        return self.apply_linear_operation(inputs, tf.cast(kernel, inputs.dtype))

    def _generate_seed(self) -> tf.Tensor:
        """Returns a stateless seed that differs between calls and between replicas."""
        context = tf.distribute.get_replica_context()
        replica_id = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
        return tf.cast(self.seed_generator.next(), tf.int64) + tf.stack([replica_id * 2**32, 0])

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return {
            **super().get_config(),
            "train_size": self.train_size,
            "kl_weight": self.kl_weight,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "seed": self.seed,
        }


class _VariationalDense(VariationalLayer):
    """A variational layer whose linear operation is a matrix product."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def get_kernel_shape(self, input_channel_count: int) -> tuple[int, ...]:
        return input_channel_count, self.units

    def apply_linear_operation(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, kernel)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units}


class _VariationalConv2D(VariationalLayer):
    """A variational layer whose linear operation is a 2D convolution."""

    def __init__(self, filters: int, kernel_size: Any, strides: Any = 1, padding: str = "valid", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.padding = make_choice_parser(("valid", "same"))(padding)
        self.kernel_size = (kernel_size,) * 2 if isinstance(kernel_size, int) else tuple(kernel_size)
        self.strides = (strides,) * 2 if isinstance(strides, int) else tuple(strides)

    def get_kernel_shape(self, input_channel_count: int) -> tuple[int, ...]:
        return (*self.kernel_size, input_channel_count, self.filters)

    def apply_linear_operation(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.conv2d(inputs, kernel, self.strides, self.padding.upper())

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        spatial_shape = [
            input_length and (input_length - (kernel_length if self.padding == "valid" else 1)) // stride + 1
            for input_length, kernel_length, stride in zip(
                input_shape[1:3], self.kernel_size, self.strides, strict=True
            )
        ]
        return (input_shape[0], *spatial_shape, self.filters)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "filters": self.filters,
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "padding": self.padding,
        }


def _sample_normal_like(tensor: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Returns N(0, 1) noise with the shape and dtype of `tensor`.

    Sampling every element would cost as much as the convolution, so example i reads one common random stream from
    offset i. Samples are independent within an example, and across examples at each spatial location, so the expected
    loss and gradient are exact.
    """
    shape = tf.shape(tensor)
    location_count = tf.reduce_prod(shape[1:-1])
    stream = tf.random.stateless_normal([shape[0] + location_count, shape[-1]], seed, dtype=tensor.dtype)
    return tf.reshape(tf.gather(stream, tf.range(shape[0])[:, None] + tf.range(location_count)), shape)


def _sample_signs_like(tensor: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Returns a random ±1 for each example and channel of `tensor`, broadcastable to its shape."""
    shape = [tf.shape(tensor)[0], *[1] * (tensor.shape.rank - 2), tensor.shape[-1]]
    return tf.cast(2 * tf.random.stateless_uniform(shape, seed, 0, 2, tf.int32) - 1, tensor.dtype)


class SparseLayer(VariationalLayer):
    """Base class of the layers with sparse variational dropout (Molchanov et al. 2017).

    Each weight has the posterior N(θ, σ²), where θ is `kernel` and log σ² is `spread`, and a log-uniform prior.
    In inference, weights with log α = log σ² − log θ² ≥ 3 are pruned.
    """

    spread_name = "log_variance"
    initial_spread = -10.0

    def compute_log_alpha(self) -> tf.Tensor:
        """Returns log α = clip(log σ² − log θ², −8, 8) for each weight."""
        return tf.clip_by_value(self.spread - tf.math.log(tf.square(self.kernel) + _EPSILON), -8.0, 8.0)

    def compute_kl_divergence(self) -> tf.Tensor:
        """Returns Σ k₁ − k₁·sigmoid(k₂ + k₃·log α) + log(1 + 1/α)/2 over the weights.

        This is the paper's approximation of the KL divergence from the prior, which has no closed form.
        """
        k1 = 0.63576
        k2 = 1.87320
        k3 = 1.48695
        log_alpha = self.compute_log_alpha()
        return tf.reduce_sum(k1 - k1 * tf.sigmoid(k2 + k3 * log_alpha) + tf.nn.softplus(-log_alpha) / 2)

    def compute_pruning_mask(self) -> tf.Tensor:
        """Returns a Boolean mask of the weights that are pruned in inference."""
        return self.compute_log_alpha() >= _LOG_ALPHA_PRUNING_THRESHOLD

    def compute_inference_kernel(self) -> tf.Tensor:
        """Returns θ with the pruned weights set to 0."""
        return tf.where(self.compute_pruning_mask(), 0.0, self.kernel)

    def sample_outputs(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns op(x, θ) + sqrt(op(x², α·θ²))·ξ, for `inputs` x, the linear operation op and ξ ~ N(0, 1)."""
        mean = self._apply_kernel(inputs, self.kernel)
        # In float16, the variance underflows, where the square root has no finite gradient, and x² overflows.
        inputs = tf.cast(inputs, tf.float32) if inputs.dtype == tf.float16 else inputs
        variance = self._apply_kernel(tf.square(inputs), tf.exp(self.compute_log_alpha()) * tf.square(self.kernel))
        noise = tf.sqrt(variance + _EPSILON) * _sample_normal_like(variance, self._generate_seed())
        return mean + tf.cast(noise, mean.dtype)


class FlipoutLayer(VariationalLayer):
    """Base class of the Bayes by Backprop layers with the Flipout estimator (Blundell et al. 2015; Wen et al. 2018).

    Each weight has the posterior N(μ, σ²), where μ is `kernel` and σ is softplus(`spread`), and the prior N(0, 1).
    In inference the layer uses μ. `tfrobust.check` samples the posterior instead.
    """

    spread_name = "rho"
    initial_spread = -6.0

    def compute_kl_divergence(self) -> tf.Tensor:
        """Returns Σ KL(N(μ, σ²) ‖ N(0, 1)) over the weights."""
        import tensorflow_probability as tfp

        posterior = tfp.distributions.Normal(self.compute_inference_kernel(), tf.nn.softplus(self.spread))
        return tf.reduce_sum(posterior.kl_divergence(tfp.distributions.Normal(0.0, 1.0)))

    def compute_inference_kernel(self) -> tf.Tensor:
        """Returns the posterior mean μ."""
        return tf.convert_to_tensor(self.kernel)

    def sample_outputs(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns op(x, μ) + op(x∘s, σ∘ξ)∘r, for `inputs` x, the linear operation op, ξ ~ N(0, 1) and signs s, r."""
        kernel_seed, input_seed, output_seed = tf.unstack(tf.random.split(self._generate_seed(), 3))
        mean = self._apply_kernel(inputs, self.kernel)
        perturbation = tf.nn.softplus(self.spread) * tf.random.stateless_normal(self.kernel.shape, kernel_seed)
        flipped_inputs = inputs * _sample_signs_like(inputs, input_seed)
        return mean + self._apply_kernel(flipped_inputs, perturbation) * _sample_signs_like(mean, output_seed)


@_serializable
class SparseDense(_VariationalDense, SparseLayer):
    """A dense layer with sparse variational dropout, from `[N,D]` to `[N,units]`.

    Each weight has a mean θ and a variance σ². In training, the layer uses the local reparameterization trick:

        outputs = activation(x·θ + sqrt(x²·σ²)∘ξ + bias),  ξ ~ N(0, 1)

    In inference it uses θ, and prunes the weights with log(σ²/θ²) ≥ 3.

    Args:
        units: Number of output features.
        train_size: Number of training examples, by which the KL divergence is divided. Required.
        kl_weight: Final weight of KL/`train_size` in the loss. Defaults to 1.
        activation: Activation function, or its name. Defaults to none.
        use_bias: Whether the layer adds a bias vector. Defaults to True.
        kernel_initializer: Initializer of θ. Defaults to `"glorot_uniform"`.
        seed: Seed of the training noise.

    Example:
        >>> SparseDense(3, train_size=1000)(tf.ones((2, 5))).shape.as_list()
        [2, 3]

    References:
        Molchanov, Ashukha and Vetrov, 2017. Variational Dropout Sparsifies Deep Neural Networks.
    """


@_serializable
class SparseConv2D(_VariationalConv2D, SparseLayer):
    """A 2D convolution with sparse variational dropout, from `[N,H,W,C]` to `[N,H',W',filters]`.

    Each weight has a mean θ and a variance σ². In training, the layer uses the local reparameterization trick:

        outputs = activation(conv(x, θ) + sqrt(conv(x², σ²))∘ξ + bias),  ξ ~ N(0, 1)

    In inference it uses θ, and prunes the weights with log(σ²/θ²) ≥ 3.

    Args:
        filters: Number of output channels.
        kernel_size: Height and width of the kernel, as an integer or a pair.
        strides: Vertical and horizontal stride, as an integer or a pair. Defaults to 1.
        padding: `"valid"` (the default) or `"same"`.
        train_size: Number of training examples, by which the KL divergence is divided. Required.
        kl_weight: Final weight of KL/`train_size` in the loss. Defaults to 1.
        activation: Activation function, or its name. Defaults to none.
        use_bias: Whether the layer adds a bias vector. Defaults to True.
        kernel_initializer: Initializer of θ. Defaults to `"glorot_uniform"`.
        seed: Seed of the training noise.

    Example:
        >>> SparseConv2D(4, 3, train_size=1000)(tf.ones((2, 8, 8, 1))).shape.as_list()
        [2, 6, 6, 4]

    References:
        Molchanov, Ashukha and Vetrov, 2017. Variational Dropout Sparsifies Deep Neural Networks.
    """


@_serializable
class FlipoutDense(_VariationalDense, FlipoutLayer):
    """A Bayesian dense layer with the Flipout estimator, from `[N,D]` to `[N,units]`.

    Each weight has the posterior N(μ, σ²) and the prior N(0, 1). In training, the layer samples one ξ ~ N(0, 1) for
    the batch, and random signs s and r for each example:

        outputs = activation(x·μ + ((x∘s)·(σ∘ξ))∘r + bias)

    In inference it uses μ. `tfrobust.check` samples the posterior instead.

    Args:
        units: Number of output features.
        train_size: Number of training examples, by which the KL divergence is divided. Required.
        kl_weight: Final weight of KL/`train_size` in the loss. Defaults to 1.
        activation: Activation function, or its name. Defaults to none.
        use_bias: Whether the layer adds a bias vector. Defaults to True.
        kernel_initializer: Initializer of μ. Defaults to `"glorot_uniform"`.
        seed: Seed of the training noise.

    Example:
        >>> FlipoutDense(3, train_size=1000)(tf.ones((2, 5))).shape.as_list()
        [2, 3]

    References:
        Blundell et al., 2015. Weight Uncertainty in Neural Networks.
        Wen et al., 2018. Flipout: Efficient Pseudo-Independent Weight Perturbations on Mini-Batches.
    """


@_serializable
class FlipoutConv2D(_VariationalConv2D, FlipoutLayer):
    """A Bayesian 2D convolution with the Flipout estimator, from `[N,H,W,C]` to `[N,H',W',filters]`.

    Each weight has the posterior N(μ, σ²) and the prior N(0, 1). In training, the layer samples one ξ ~ N(0, 1) for
    the batch, and random signs s and r for each example and channel:

        outputs = activation(conv(x, μ) + conv(x∘s, σ∘ξ)∘r + bias)

    In inference it uses μ. `tfrobust.check` samples the posterior instead.

    Args:
        filters: Number of output channels.
        kernel_size: Height and width of the kernel, as an integer or a pair.
        strides: Vertical and horizontal stride, as an integer or a pair. Defaults to 1.
        padding: `"valid"` (the default) or `"same"`.
        train_size: Number of training examples, by which the KL divergence is divided. Required.
        kl_weight: Final weight of KL/`train_size` in the loss. Defaults to 1.
        activation: Activation function, or its name. Defaults to none.
        use_bias: Whether the layer adds a bias vector. Defaults to True.
        kernel_initializer: Initializer of μ. Defaults to `"glorot_uniform"`.
        seed: Seed of the training noise.

    Example:
        >>> FlipoutConv2D(4, 3, padding="same", train_size=1000)(tf.ones((2, 8, 8, 1))).shape.as_list()
        [2, 8, 8, 4]

    References:
        Blundell et al., 2015. Weight Uncertainty in Neural Networks.
        Wen et al., 2018. Flipout: Efficient Pseudo-Independent Weight Perturbations on Mini-Batches.
    """
