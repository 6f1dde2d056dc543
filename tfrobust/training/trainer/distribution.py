"""The distribution strategy, the devices and the default precision of a training run."""

import functools
import os

import tensorflow as tf

from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.runtime.cpu_features import read_cpu_features


@functools.cache
def get_strategy(name: str) -> tf.distribute.Strategy:
    """Returns the distribution strategy called `name`, which is created once in each process.

    `"mirrored"` uses all GPUs, or all logical CPU devices if there is no GPU. `"multi_worker"` must be created before
    any other TensorFlow operation runs.

    Raises:
        InputError: If `name` is `"multi_worker"` and `TF_CONFIG` is unset or invalid.
    """
    if name == "single":
        return tf.distribute.get_strategy()
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    example = '{"cluster": {"worker": ["HOST:PORT", ...]}, "task": {"type": "worker", "index": 0}}'
    hint = f"Set TF_CONFIG on each worker: {example}"
    if not os.environ.get("TF_CONFIG"):
        raise InputError(
            f"--strategy=multi_worker requires the environment variable TF_CONFIG, which is unset.\n{hint}"
        )
    with as_input_error("Cannot join the cluster", hint):
        return tf.distribute.MultiWorkerMirroredStrategy()


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether this process is the worker of `strategy` that writes files and logs progress."""
    return bool(strategy.extended.should_checkpoint) if strategy.cluster_resolver else True


def get_local_replica_ids(strategy: tf.distribute.Strategy) -> list[int]:
    """Returns the ids of the replicas of `strategy` that run in this process."""
    ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
    return [int(replica_id) for replica_id in strategy.experimental_local_results(ids)]


def sum_over_replicas(strategy: tf.distribute.Strategy, value: int) -> int:
    """Returns the sum of `value` over all replicas. This is a collective operation, which every worker must call."""
    return int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(value, tf.int64)), axis=None))


def get_local_devices(strategy: tf.distribute.Strategy, variable: tf.Variable) -> list[str]:
    """Returns the device of each replica in this process, on which `strategy` has placed `variable`."""
    return [component.device for component in strategy.experimental_local_results(variable)]


def is_gpu(device: str) -> bool:
    """Returns whether the TensorFlow device name `device` refers to a GPU."""
    return tf.DeviceSpec.from_string(device).device_type == "GPU"


def detect_fastest_precision() -> str:
    """Returns the 16-bit policy that the hardware accelerates, or else `"float32"`, since emulation is far slower.

    NVIDIA GPUs accelerate bfloat16 from compute capability 8.0, and float16, which needs loss scaling, from 7.0.
    """
    if gpus := tf.config.get_visible_devices("GPU"):
        capability = min(
            tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in gpus
        )
        if capability >= (8, 0):
            return "mixed_bfloat16"
        return "mixed_float16" if capability >= (7, 0) else "float32"
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return "mixed_bfloat16" if uses_onednn and {"avx512_bf16", "amx_bf16"} & read_cpu_features() else "float32"
