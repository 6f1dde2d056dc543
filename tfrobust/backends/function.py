"""Wraps a Python function from images to class scores as a `Model`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrobust.backends.forward_only_model import ForwardOnlyModel, build_forward_only_model, compute_sample_scores
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.layout import resolve_layout
from tfrobust.backends.output_scores import SCORES, choose_output, infer_output_spec
from tfrobust.core.model import ModelSpec


@dataclasses.dataclass(frozen=True)
class _FunctionEngine:
    function: Callable[[np.ndarray], Any]
    output: str | None

    def run(self, images: np.ndarray) -> dict[str, np.ndarray]:
        result = self.function(images.copy())  # Keras's preprocess_input, among others, modifies its argument.
        if isinstance(result, tuple | list) and any(np.ndim(output) > 1 for output in result):
            result = {str(index): output for index, output in enumerate(result)}
        return {SCORES: np.array(choose_output(result, self.output) if isinstance(result, Mapping) else result)}

    def release(self) -> None:
        """Does nothing, since the caller owns the function's memory."""


def open_function(spec: ModelSpec, data: DataInfo) -> ForwardOnlyModel:
    """Opens `spec.source`, a function from float32 images `[N,H,W,C]` to scores `[N,K]`, or `[N]` for two classes.

    The model has no digest, since changes to its code or weights cannot be detected.
    """
    engine = _FunctionEngine(spec.source, spec.output)
    size = spec.preprocessing.size or data.size
    layout = resolve_layout(None, size, data.channel_count, spec.data_format, "channels_last")
    images = data.get_sample_images(layout.shape)

    def compute_scores(gain: float) -> list[np.ndarray]:
        return compute_sample_scores(engine, layout, images * gain, spec.preprocessing, spec.batch_size)

    output_spec = infer_output_spec(compute_scores(1), spec.head, compute_scores)
    return build_forward_only_model(
        engine, layout, output_spec, spec, "a Python function", device=None, facts={"format": "Python function"}
    )
