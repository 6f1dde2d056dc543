"""The device on which TensorFlow runs models in this process. Nothing here changes TensorFlow's configuration."""

import functools

import tensorflow as tf


def has_gpu() -> bool:
    """Returns whether a GPU is visible to TensorFlow."""
    return bool(tf.config.list_logical_devices("GPU"))


def get_device_name() -> str:
    """Returns "CPU", or the first visible GPU as in "GPU (Tesla T4)"."""
    if not has_gpu():
        return "CPU"
    gpus = tf.config.get_visible_devices("GPU")
    product_name = gpus and tf.config.experimental.get_device_details(gpus[0]).get("device_name")
    return f"GPU ({product_name})" if product_name else "GPU"


@functools.cache
def _read_gpu_memory_limit() -> int:
    """Returns the bytes that TensorFlow may use on the first GPU: those free at its start, or the caller's limit."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # The eager API does not expose the limit.
        return next((device.memory_limit_bytes for device in session.list_devices() if device.device_type == "GPU"), 0)


def read_free_gpu_memory() -> int | None:
    """Returns the bytes that this process can still allocate on the first GPU, or None if there is no GPU."""
    if not has_gpu() or not (limit_bytes := _read_gpu_memory_limit()):
        return None
    return limit_bytes - tf.config.experimental.get_memory_info("GPU:0")["current"]
