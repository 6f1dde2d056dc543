"""Mocks of TensorFlow's device queries. The operations still run on the CPU."""

import contextlib
from unittest import mock

import tensorflow as tf

from tfrobust.backends.tensorflow import device


@contextlib.contextmanager
def mock_gpu(name="Tesla T4", limit_bytes=15 * 2**30, used_bytes=0):
    """Makes one GPU appear to be visible, or none if `name` is None."""
    gpus = [tf.config.LogicalDevice("/device:GPU:0", "GPU")] if name else []
    list_devices = tf.config.list_logical_devices

    def list_logical_devices(device_type=None):
        return gpus if device_type == "GPU" else list_devices(device_type)

    with (
        mock.patch.object(tf.config, "list_logical_devices", list_logical_devices),
        mock.patch.object(tf.config, "get_visible_devices", return_value=gpus),
        mock.patch.object(tf.config.experimental, "get_device_details", return_value={"device_name": name}),
        mock.patch.object(tf.config.experimental, "get_memory_info", return_value={"current": used_bytes}),
        mock.patch.object(device, "_read_gpu_memory_limit", return_value=limit_bytes),
    ):
        yield
