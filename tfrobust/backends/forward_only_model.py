"""`ForwardOnlyModel`: a `Model` for any runtime that supports only inference."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from tfrobust.backends.batching import Batcher, choose_batch_size_by_pixels
from tfrobust.backends.output_scores import (
    FEATURES,
    SAMPLES,
    SCORES,
    OutputSpec,
    compute_sample_outputs,
    get_score_width,
)
from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.heads import HEADS
from tfrobust.core.model import InputLayout, ModelInfo, ModelSpec
from tfrobust.core.preprocessing import Preprocessing, format_shape

_MAX_FILE_BYTES = 2**31 - 1


class Engine(Protocol):
    """A picklable runtime for one model."""

    def run(self, images: np.ndarray) -> Mapping[str, np.ndarray]:
        """Returns `SCORES`, and an export's `FEATURES` and `SAMPLES`, for float32 `images` in the model's layout."""

    def release(self) -> None:
        """Frees the runtime's memory. The engine remains usable."""


@dataclasses.dataclass(frozen=True, eq=False)
class ForwardOnlyModel:
    """A model without gradients, run by `engine`."""

    engine: Engine
    layout: InputLayout
    output_spec: OutputSpec
    info: ModelInfo

    @functools.cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self.info.batch_size, self.layout.fixed_batch_size)

    def forward(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns logits `[S,N,K]` for `images`, and features `[N,D]` if the model is an export that has them."""
        outputs = run_engine(self.engine, self.layout, images, self._batcher)
        logits = outputs[SAMPLES].transpose(1, 0, 2) if SAMPLES in outputs else self._to_logits(outputs)[None]
        return logits, outputs.get(FEATURES)

    def compute_class_scores(self, images: np.ndarray) -> np.ndarray:
        """Returns scores `[N,K]` for `images`, without Monte Carlo sampling."""
        outputs = run_engine(self.engine, self.layout, images, self._batcher)
        return HEADS[self.info.head].get_class_logits(self._to_logits(outputs))

    def compute_margin_gradient(
        self, images: np.ndarray, predicted_classes: np.ndarray, target_classes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Raises `InputError` with `info.no_gradient_reason`."""
        raise InputError(f"The model has no gradient: {self.info.no_gradient_reason}.")

    def release(self) -> None:
        """Frees the engine's memory."""
        self.engine.release()

    def _to_logits(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.output_spec.to_logits(outputs[SCORES], np).astype(np.float32)


def run_engine(engine: Engine, layout: InputLayout, images: np.ndarray, batcher: Batcher) -> dict[str, np.ndarray]:
    """Returns the outputs of `engine` for any number of `images` `[N,H,W,C]`, with `SCORES` as float32 `[N,K]`."""

    def run_batch(batch: np.ndarray) -> dict[str, np.ndarray]:
        outputs = dict(engine.run(layout.convert(np.asarray(batch, np.float32), np)))
        scores = outputs[SCORES]
        # Integers can be quantized scores, but one integer per image is a predicted label.
        is_score_dtype = scores.dtype.kind == "f" or (scores.dtype.kind in "iu" and scores.size > len(batch))
        if len(batch) == 1 and scores.ndim < 2:
            scores = scores.reshape(1, -1)
        width = get_score_width(scores.shape, scores.dtype.name, is_score_dtype=is_score_dtype)
        if len(scores) != len(batch):
            raise InputError(
                f"The model returned scores of shape {format_shape(scores.shape)} for {len(batch)} images. "
                "Expected a batch of scores with a row for each image."
            )
        return outputs | {SCORES: scores.reshape(-1, width).astype(np.float32)}

    run_images = functools.partial(batcher.run, run_batch)
    return Batcher(1).run(run_images, images) if layout.is_unbatched else run_images(images)


def compute_sample_scores(
    engine: Engine, layout: InputLayout, images: np.ndarray, preprocessing: Preprocessing, batch_size: int | None
) -> list[np.ndarray]:
    """Returns scores `[N,K]` for `images` in [0, 1], under each pixel range that `preprocessing` leaves possible."""
    batcher = Batcher(batch_size or choose_batch_size_by_pixels(layout.shape), layout.fixed_batch_size)
    with as_input_error(f"The model does not run on float32 images of {format_shape(layout.shape)}"):
        return compute_sample_outputs(
            lambda batch: run_engine(engine, layout, batch, batcher)[SCORES], images, preprocessing
        )


def build_forward_only_model(
    engine: Engine, layout: InputLayout, output_spec: OutputSpec, spec: ModelSpec, description: str, **info_fields: Any
) -> ForwardOnlyModel:
    """Wraps `engine` as a model.

    Args:
        engine: Runs the model.
        layout: The layout of its input.
        output_spec: How to convert its scores to logits.
        spec: The user's options for the model.
        description: The kind of model, for messages, such as "an .onnx file".
        **info_fields: Further fields of `ModelInfo`.
    """
    head = output_spec.resolve_head(spec.head)
    notes = [output_spec.note] if output_spec.note else []
    if spec.mc_dropout:
        notes.append(f"Dropout cannot be enabled in {description}, so --mc_dropout does not apply.")
    info = ModelInfo(
        shape=layout.shape,
        layout=layout,
        class_count=max(2, output_spec.width) - HEADS[head].extra_logit_count,
        head=head,
        batch_size=spec.batch_size or choose_batch_size_by_pixels(layout.shape),
        no_features_reason=f"{description} exposes only its class scores, not its hidden layers",
        no_gradient_reason=f"{description} provides no gradient",
        notes=tuple(notes),
        **info_fields,
    )
    return ForwardOnlyModel(engine, layout, output_spec, info)


def import_optional_module(name: str, extra: str, description: str) -> ModuleType:
    """Imports the module `name`, or raises `InputError` saying that `description` needs the pip `extra`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"Running {description} needs the package {name.partition('.')[0]}. "
            f"Install it: pip install 'tfrobust[{extra}]'"
        ) from error


def require_file_size(size_bytes: int) -> None:
    """Raises `InputError` if `size_bytes` exceeds what a flatbuffer or protobuf can hold, before the file is read."""
    if size_bytes > _MAX_FILE_BYTES:
        raise InputError(f"The model has {size_bytes / 2**30:.1f} GiB, and the limit is 2 GiB. Pass a smaller model.")
