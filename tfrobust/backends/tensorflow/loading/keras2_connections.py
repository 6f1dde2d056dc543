"""Detects a layer whose input no other layer produces, on which the Keras 2 loader would loop forever.

The configuration alone cannot reveal this: whether a nested model's node indices start at 0 or 1 depends on how it
was built. The loader's progress is therefore monitored.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from tfrobust.backends.tensorflow.private_api import wrap_keras2_reconstruction
from tfrobust.core.errors import InputError


class _MonitoredLayerConfigs:
    """The layer configurations of a model. The loader iterates over them repeatedly until all calls are connected."""

    def __init__(self, layer_configs: Sequence[Any], layers: Mapping[str, Any]) -> None:
        self._layer_configs = layer_configs
        self._layers = layers
        self._expected_call_counts = self._count_calls()
        for layer_config in layer_configs:
            self._expected_call_counts[layer_config["name"]] += len(layer_config["inbound_nodes"])
        self._pass_counts: Counter[int] = Counter()

    def _count_calls(self) -> Counter[str]:
        return Counter({name: len(layer.inbound_nodes) for name, layer in self._layers.items()})

    def __iter__(self) -> Iterator[Any]:
        call_counts = self._count_calls()
        self._pass_counts[call_counts.total()] += 1
        if self._pass_counts[call_counts.total()] > 2:  # The first pass only queues the calls.
            name = next(iter(self._expected_call_counts - call_counts), "?")
            raise InputError(f"The model is corrupt: no layer produces the input of its layer {name}. Save it again.")
        return iter(self._layer_configs)


def _reconstruct_model(
    library: ModuleType,
    reconstruct: Callable[..., Any],
    config: Any,
    custom_objects: Any = None,
    created_layers: Any = None,
) -> Any:
    """Calls Keras 2's `reconstruct` function on `config`, with its layer list replaced by `_MonitoredLayerConfigs`."""
    layer_configs = config["layers"]
    layers = created_layers or {}
    for layer_config in layer_configs:
        if layer_config["name"] not in layers:
            layers[layer_config["name"]] = library.layers.deserialize(layer_config, custom_objects=custom_objects)
    return reconstruct(config | {"layers": _MonitoredLayerConfigs(layer_configs, layers)}, custom_objects, layers)


def detect_unconnected_layers(tf_keras: ModuleType) -> AbstractContextManager[None]:
    """Returns a context in which `tf_keras` raises `InputError` instead of looping forever, also in nested models."""
    return wrap_keras2_reconstruction(functools.partial(_reconstruct_model, tf_keras))
