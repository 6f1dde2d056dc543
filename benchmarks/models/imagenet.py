"""MobileNetV2 and EfficientNetB0 as Functional Keras models, with timm's ImageNet weights (Wightman 2019).

They take 224×224 RGB images with pixel range 0:255, and return logits.
"""

import dataclasses
import itertools

import keras
import numpy as np
from keras import KerasTensor, layers

# The Hugging Face repository and the activation of each architecture.
ARCHITECTURES = {
    "MobileNetV2": ("timm/mobilenetv2_100.ra_in1k", "relu6"),
    "EfficientNetB0": ("timm/efficientnet_b0.ra_in1k", "silu"),
}
_STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406]) * 255
_PIXEL_STDDEV = np.array([0.229, 0.224, 0.225]) * 255


def _apply_with_weights(layer: layers.Layer, x: KerasTensor, *weights: np.ndarray) -> KerasTensor:
    x = layer(x)
    layer.set_weights(weights)
    return x


@dataclasses.dataclass(frozen=True)
class _TimmModelBuilder:
    """Applies Keras layers whose weights are read from the PyTorch state dictionary `weights`, by module name."""

    weights: dict[str, np.ndarray]
    activation: str

    def apply_conv_batch_norm(
        self, x: KerasTensor, conv_name: str, norm_name: str, stride: int = 1, *, use_activation: bool = True
    ) -> KerasTensor:
        kernel = self.weights[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        kernel_size = len(kernel)
        padding = "same" if stride == 1 else "valid"
        x = x if stride == 1 else layers.ZeroPadding2D(kernel_size // 2)(x)
        if conv_name.endswith("_dw"):
            convolution = layers.DepthwiseConv2D(kernel_size, stride, padding, use_bias=False)
            kernel = kernel.swapaxes(2, 3)
        else:
            convolution = layers.Conv2D(kernel.shape[3], kernel_size, stride, padding, use_bias=False)
        x = _apply_with_weights(convolution, x, kernel)
        norm_weights = (self.weights[f"{norm_name}.{key}"] for key in ("weight", "bias", "running_mean", "running_var"))
        x = _apply_with_weights(layers.BatchNormalization(epsilon=1e-5), x, *norm_weights)
        return layers.Activation(self.activation)(x) if use_activation else x

    def apply_dense(self, x: KerasTensor, name: str, activation: str | None = None) -> KerasTensor:
        kernel = self.weights[f"{name}.weight"].squeeze().T
        return _apply_with_weights(layers.Dense(kernel.shape[1], activation), x, kernel, self.weights[f"{name}.bias"])

    def apply_inverted_residual(self, inputs: KerasTensor, name: str, stride: int) -> KerasTensor:
        """Applies the block `name`, with expansion and with squeeze-and-excitation if it has weights for them."""
        norm_names = (f"{name}.bn{index}" for index in (1, 2, 3))
        has_expansion = f"{name}.conv_pwl.weight" in self.weights
        x = self.apply_conv_batch_norm(inputs, f"{name}.conv_pw", next(norm_names)) if has_expansion else inputs
        x = self.apply_conv_batch_norm(x, f"{name}.conv_dw", next(norm_names), stride)
        if f"{name}.se.conv_reduce.weight" in self.weights:
            gate = self.apply_dense(layers.GlobalAveragePooling2D(keepdims=True)(x), f"{name}.se.conv_reduce", "silu")
            x = layers.Multiply()([x, self.apply_dense(gate, f"{name}.se.conv_expand", "sigmoid")])
        projection_name = f"{name}.conv_pwl" if has_expansion else f"{name}.conv_pw"
        x = self.apply_conv_batch_norm(x, projection_name, next(norm_names), use_activation=False)
        return layers.Add()([inputs, x]) if inputs.shape == x.shape else x


def load_pretrained_model(architecture: str) -> keras.Model:
    """Builds `architecture`, a key of `ARCHITECTURES`, with weights downloaded from the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    repository, activation = ARCHITECTURES[architecture]
    builder = _TimmModelBuilder(load_file(hf_hub_download(repository, "model.safetensors")), activation)
    images = keras.Input((224, 224, 3))
    x = layers.Normalization(mean=_PIXEL_MEAN.tolist(), variance=(_PIXEL_STDDEV**2).tolist())(images)
    x = builder.apply_conv_batch_norm(x, "conv_stem", "bn1", 2)
    for stage_index, stride in enumerate(_STAGE_STRIDES):
        block_names = (f"blocks.{stage_index}.{block_index}" for block_index in itertools.count())
        for name in itertools.takewhile(lambda name: f"{name}.bn1.bias" in builder.weights, block_names):
            x = builder.apply_inverted_residual(x, name, stride if name.endswith(".0") else 1)
    x = layers.GlobalAveragePooling2D()(builder.apply_conv_batch_norm(x, "conv_head", "bn2"))
    return keras.Model(images, builder.apply_dense(x, "classifier"), name=architecture)
