"""Evaluation in full float32 precision. Recent GPUs round matmul inputs to 10 bits by default (TensorFloat-32)."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

_lock = threading.Lock()
_saved_settings: list[bool] = []  # One per active context. The first is the user's setting.


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Disables TensorFloat-32, and restores the user's setting when the last active context in any thread exits."""
    with _lock:
        _saved_settings.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _lock:
            tf.config.experimental.enable_tensor_float_32_execution(_saved_settings.pop())
