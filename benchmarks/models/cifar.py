"""CIFAR-10 models trained by `model.fit` with a typical recipe: Adam, cosine decay, random crops and flips."""

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from tfrobust.training.trainer.distribution import detect_fastest_precision

_EPOCH_COUNT = 12
_BATCH_SIZE = 128
_PEAK_LEARNING_RATE = 5e-3
# These training images are excluded, so that augmentations can be tuned on them.
_VALIDATION_IMAGE_COUNT = 5_000


def _apply_conv_batch_norm(x: KerasTensor, filters: int, stride: int = 1) -> KerasTensor:
    return layers.BatchNormalization(momentum=0.9)(layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x))


def _apply_resnet8(x: KerasTensor) -> KerasTensor:
    """Applies three residual blocks, as in MLPerf Tiny. The model has 78,000 parameters."""
    x = layers.ReLU()(_apply_conv_batch_norm(x, 16))
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        residual = _apply_conv_batch_norm(layers.ReLU()(_apply_conv_batch_norm(x, filters, stride)), filters)
        x = layers.ReLU()(residual + (x if stride == 1 else layers.Conv2D(filters, 1, stride)(x)))
    return layers.GlobalAveragePooling2D()(x)


def _apply_vgg6(x: KerasTensor) -> KerasTensor:
    """Applies five convolutions. With its dense layer, the model has 540,000 parameters."""
    for stage_filters in ((32,), (64,), (128, 128), (256,)):
        for filters in stage_filters:
            x = layers.ReLU()(_apply_conv_batch_norm(x, filters))
        x = layers.MaxPooling2D()(x)
    return layers.GlobalAveragePooling2D()(x)


ARCHITECTURES = {"resnet8": _apply_resnet8, "vgg6": _apply_vgg6}


def _build_model(architecture: str, dtype_policy: str) -> keras.Model:
    keras.config.set_dtype_policy(dtype_policy)
    images = keras.Input((32, 32, 3))
    probabilities = layers.Dense(10, "softmax", dtype="float32")(ARCHITECTURES[architecture](images))
    model = keras.Model(images, probabilities, name=architecture)
    keras.config.set_dtype_policy("float32")
    return model


def _crop_and_flip(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    padded_image = tf.pad(image, [[4, 4], [4, 4], [0, 0]], "REFLECT")
    return tf.image.random_flip_left_right(tf.image.random_crop(padded_image, image.shape)), label


def train_cifar_model(architecture: str, images: np.ndarray, labels: np.ndarray) -> keras.Model:
    """Trains `architecture` on `images` in [0, 1] and their `labels`, and returns it in float32."""
    keras.utils.set_random_seed(0)
    indices = np.random.default_rng(0).permutation(len(images))[_VALIDATION_IMAGE_COUNT:]
    dataset = tf.data.Dataset.from_tensor_slices((images[indices], labels[indices])).shuffle(len(indices))
    dataset = dataset.map(_crop_and_flip).batch(_BATCH_SIZE, drop_remainder=True).prefetch(2)
    model = _build_model(architecture, detect_fastest_precision())
    schedule = keras.optimizers.schedules.CosineDecay(_PEAK_LEARNING_RATE, _EPOCH_COUNT * len(dataset))
    model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", jit_compile=False)
    model.fit(dataset, epochs=_EPOCH_COUNT, shuffle=False, verbose=0)
    float32_model = _build_model(architecture, "float32")
    float32_model.set_weights(model.get_weights())
    return float32_model
