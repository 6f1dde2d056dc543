"""`ServedModel`: runs an export through its serving signature, as a server or a device does."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.backends.batching import Batcher, choose_batch_size_by_pixels
from tfrobust.backends.litert import create_interpreter
from tfrobust.backends.model_files import find_latest_version
from tfrobust.backends.tensorflow.tf_logging import buffer_stderr
from tfrobust.core.errors import InputError
from tfrobust.core.export_record import TFLITE_FILE, ExportRecord
from tfrobust.core.preprocessing import Geometry
from tfrobust.core.results import Table
from tfrobust.storage.export_record import read_export_record
from tfrobust.storage.files import StrPath
from tfrobust.storage.migrations import migrate_decisions

SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """A function from float32 images to named outputs, each with a row per image.

    Attributes:
        run: Computes the outputs for one batch.
        shape: The batch size (None if dynamic), height, width and channel count.
        max_batch_size: The batch size to use if it is dynamic, or None for the default.
    """

    run: Callable[[np.ndarray], Table]
    shape: tuple[int | None, int, int, int]
    max_batch_size: int | None = None

    def __call__(self, images: np.ndarray) -> Table:
        """Returns the outputs for one or more `images`."""
        return self._batcher.run(self.run, np.asarray(images, np.float32))

    @functools.cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self.max_batch_size or choose_batch_size_by_pixels(self.shape[1:]), self.shape[0])


def create_signature_runner(content: bytes) -> Any:
    """Returns LiteRT's runner for the default signature of the `.tflite` file in `content`."""
    interpreter = create_interpreter(content)
    with buffer_stderr():  # LiteRT logs its delegate.
        interpreter.allocate_tensors()
    return interpreter.get_signature_runner(SIGNATURE)


def load_tflite_signature(content: bytes) -> Signature:
    """Returns the signature of the `.tflite` file in `content`, which `export` must have converted."""
    runner = create_signature_runner(content)
    batch_size, height, width, channels = runner.get_input_details()["images"]["shape_signature"].tolist()
    return Signature(
        lambda images: runner(images=images), (batch_size if batch_size > 0 else None, height, width, channels)
    )


def _load_saved_model_signature(directory: Path, trust_model: bool) -> Signature:
    import tensorflow as tf

    from tfrobust.backends.tensorflow.device import read_free_gpu_memory
    from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
    from tfrobust.backends.tensorflow.precision import disable_tf32

    model = load_tensorflow_model(directory, (), trust_model).model

    def run(images: np.ndarray) -> Table:
        with disable_tf32():
            outputs = model.signatures[SIGNATURE](images=tf.constant(images))
            return {name: tensor.numpy() for name, tensor in outputs.items()}

    shape = tuple(model.signatures[SIGNATURE].structured_input_signature[1]["images"].shape)
    return Signature(run, shape, choose_batch_size_by_pixels(shape[1:], read_free_gpu_memory()))


@dataclasses.dataclass(frozen=True, eq=False)
class ServedModel:
    """An opened export, which applies its own thresholds."""

    record: ExportRecord
    signature: Signature

    @property
    def geometry(self) -> Geometry:
        """The shape and resizing method of its input."""
        return self.record.preprocessing.to_geometry(self.signature.shape[1:])

    def decide(self, images: np.ndarray) -> Table:
        """Returns all outputs of `serving_default` for one or more `images` `[N,H,W,C]` in [0, 1], at `geometry`.

        `class_name` and `reason` are arrays of `str`.
        """
        outputs = self.signature(images)
        if "reason" not in outputs:
            return migrate_decisions(outputs, self.record)
        return outputs | {key: np.array([text.decode() for text in outputs[key]]) for key in ("class_name", "reason")}


def open_export(path: StrPath, trust_model: bool = False, batch_size: int | None = None) -> ServedModel:
    """Opens the output of `export`.

    Args:
        path: The export's directory, a directory of numbered versions of it, or its `.tflite` file.
        trust_model: Whether to load a SavedModel that contains file or Python operations.
        batch_size: The maximum number of images in a call, or None to derive it from the available memory.

    Raises:
        InputError: If `path` does not exist or is not an export.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"The export {path} does not exist. Pass the --out directory of `tfrobust export`.")
    if path.name == "saved_model.pb":
        path = path.parent
    record = read_export_record(path)
    if record is None and (version := find_latest_version(path)):
        return open_export(version, trust_model, batch_size)
    if record is None:
        raise InputError(f"{path} is not an export, so it has no thresholds. Create one with `tfrobust export`.")
    file = path if path.is_file() else path / TFLITE_FILE
    if file.is_file() and not (path / "saved_model.pb").is_file():
        signature = load_tflite_signature(file.read_bytes())
    else:
        signature = _load_saved_model_signature(path, trust_model)
    return ServedModel(record, dataclasses.replace(signature, max_batch_size=batch_size or signature.max_batch_size))
