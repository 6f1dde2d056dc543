"""`open_model`: opens a model with the backend that its format requires."""

import sys
from pathlib import Path
from typing import Any

from tfrobust.backends.function import open_function
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.litert import open_tflite
from tfrobust.backends.model_files import find_latest_version
from tfrobust.backends.onnx import open_onnx
from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.export_record import TFLITE_FILE
from tfrobust.core.model import Model, ModelSpec

__all__ = ["DataInfo", "open_model"]


def open_model(spec: ModelSpec, data: DataInfo) -> Model:
    """Opens the model in `spec`, and reads its stored or embedded preprocessing and class names.

    A dynamic input size is taken from `spec.preprocessing`, else from the model's record or preprocessor, else from
    `data`. It is never guessed for images of mixed sizes.

    Raises:
        InputError: If the model cannot be read or run, or is not an image classifier.
    """
    if spec.path:
        with as_input_error("The model cannot be read"):
            file = _resolve_tflite_path(Path(spec.path).expanduser())
            header = _read_header(file)
            if header[4:] == b"TFL3":
                return open_tflite(file, spec, data)
            if file.suffix.lower() == ".onnx" and header.startswith(b"\x08"):  # The protobuf tag of `ir_version`.
                return open_onnx(file, spec, data)
    elif not _is_tensorflow(spec.source):
        if not callable(spec.source):
            raise InputError(
                f"The model is of type {type(spec.source).__name__}, which cannot be run. "
                "Pass a Keras model, the path of a saved model, or a function from images to class scores."
            )
        return open_function(spec, data)
    from tfrobust.backends.tensorflow.opening import open_tensorflow_model

    return open_tensorflow_model(spec, data)


def _resolve_tflite_path(path: Path) -> Path:
    """Returns the `.tflite` file in an export directory `path` or in its latest version, or else `path` itself."""
    if any((path / name).is_file() for name in ("saved_model.pb", "model.keras")):
        return path
    directory = find_latest_version(path) or path
    has_only_tflite = (directory / TFLITE_FILE).is_file() and not (directory / "saved_model.pb").is_file()
    return directory / TFLITE_FILE if has_only_tflite else path


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(8)


def _is_tensorflow(source: Any) -> bool:
    if hasattr(source, "signatures") and (source.signatures or not callable(source)):
        return True
    if not sys.modules.keys() & {"keras", "tf_keras"}:  # Avoids importing them for a plain function.
        return False
    from tfrobust.backends.tensorflow.private_api import is_keras

    return is_keras(source)
