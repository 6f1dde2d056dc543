"""Reads Keras's file formats as data, and has Keras load a temporary copy with a rebuilt configuration."""

import dataclasses
import importlib
import io
import json
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py
import keras
import tensorflow as tf

from tfrobust.backends.tensorflow.loading import safety, sharded_weights
from tfrobust.backends.tensorflow.loading.keras2_connections import detect_unconnected_layers
from tfrobust.backends.tensorflow.loading.keras_allowlist import UserObjects
from tfrobust.backends.tensorflow.loading.keras_config import create_unknown_object_error, rebuild_config
from tfrobust.core.errors import InputError, MachineError, as_input_error, summarize_error, translate_resource_errors
from tfrobust.core.training_record import TrainingRecord
from tfrobust.storage.training_record import read_training_record

ARCHIVE_MEMBERS = frozenset({"config.json", "metadata.json", "model.weights.h5"})
SAVE_AGAIN_HINT = "Save the whole model again with model.save('model.keras')."
CORRUPT_FILE_HINT = "Copy or download it again."
_UNKNOWN_OBJECT_PATTERN = re.compile(
    r"(?:Unknown \w+(?: function)?:|Could not locate \w+|function identifier:) '?([\w>]+)"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KerasFile:
    """The contents of a saved Keras model, none of which has been executed.

    Attributes:
        config: The model configuration.
        version: The version of Keras that wrote the file.
        weights: An HDF5 file, in the layout of `.h5` models or of `.keras` archives.
        assets: The files that its layers saved, by archive member name.
        loss: The serialized loss of its compile configuration.
        training: The record of the tfrobust training run that wrote the file, if any.
        file_pair: The file names of the architecture and the weights, if they were saved separately.
    """

    config: Any
    version: str
    weights: io.BytesIO
    assets: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    loss: Any = None
    training: TrainingRecord | None = None
    file_pair: tuple[str, str] | None = None


@contextmanager
def translate_parse_errors(subject: str = "The file") -> Iterator[None]:
    """Converts any error within the context to an `InputError` that reports `subject` as corrupt."""
    with as_input_error(f"{subject} is truncated or corrupt", CORRUPT_FILE_HINT):
        yield


def filter_model_files(names: Iterable[str]) -> list[str]:
    """Returns the sorted `names` that have the suffix of a model file."""
    return sorted(
        name for name in names if name.endswith((".keras", ".h5", ".hdf5", ".tflite", ".onnx", "saved_model.pb"))
    )


def read_json(path: Path) -> Any:
    """Parses the JSON file at `path`, within the size limit for configurations."""
    safety.require_size(path.name, path.stat().st_size, safety.MAX_CONFIG_BYTES)
    return json.loads(path.read_bytes())


def _read_weights(path: Path) -> io.BytesIO:
    safety.require_size(path.name, path.stat().st_size)
    return io.BytesIO(path.read_bytes())


def _from_members(config: Any, metadata: Any, weights: io.BytesIO, assets: Mapping[str, bytes]) -> KerasFile:
    loss = (config.get("compile_config") or {}).get("loss")
    version = str(metadata.get("keras_version", "3"))
    return KerasFile(config=config, version=version, weights=weights, assets=assets, loss=loss)


def read_archive(path: Path) -> KerasFile:
    """Reads the `.keras` archive at `path`."""
    with translate_parse_errors(), zipfile.ZipFile(path) as archive:
        safety.require_archive_size(archive)
        if not set(archive.namelist()) >= ARCHIVE_MEMBERS:
            candidates = filter_model_files(archive.namelist())
            hint = f"Extract it, and pass {candidates[0]}." if candidates else SAVE_AGAIN_HINT
            raise InputError(f"The file is a zip archive, but not a Keras model. {hint}")
        config, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
        assets = {name: archive.read(name) for name in archive.namelist() if name.startswith("assets/")}
        keras_file = _from_members(config, metadata, io.BytesIO(archive.read("model.weights.h5")), assets)
        return dataclasses.replace(keras_file, training=read_training_record(archive))


def read_unzipped(directory: Path) -> KerasFile:
    """Reads a `directory` that was saved with `zipped=False`, as model hubs do."""
    with translate_parse_errors("A file in the directory"):
        files = [path for path in directory.glob("assets/**/*") if path.is_file()]
        safety.require_size("The assets directory", sum(path.stat().st_size for path in files))
        assets = {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
        config, metadata = (read_json(directory / name) for name in ("config.json", "metadata.json"))
        return _from_members(config, metadata, _read_weights(directory / "model.weights.h5"), assets)


def read_hdf5(path: Path) -> KerasFile:
    """Reads the complete `.h5` model at `path`."""
    with translate_parse_errors(), h5py.File(weights := _read_weights(path)) as file:
        safety.require_size("The configuration", len(file.attrs["model_config"]), safety.MAX_CONFIG_BYTES)
        return KerasFile(
            config=json.loads(file.attrs["model_config"]),
            version=tf.compat.as_text(file.attrs.get("keras_version", "2")),
            weights=weights,
            loss=json.loads(file.attrs.get("training_config", "{}")).get("loss"),
        )


def read_pair(architecture: Path, weights: Path, *, trusted: bool) -> KerasFile:
    """Reads the `architecture` from `model.to_json()` and the `weights` from `model.save_weights()`.

    Only Keras 2 stores its version in the JSON. `trusted` allows shards that refer to other files.
    """
    with translate_parse_errors(architecture.name):
        config = read_json(architecture)
        version = str(config.get("keras_version", "3" if "module" in config else "2"))
    with translate_parse_errors(weights.name):
        content = (
            sharded_weights.merge_shards(weights, trusted=trusted)
            if sharded_weights.is_index(weights)
            else _read_weights(weights)
        )
    return KerasFile(config=config, version=version, weights=content, file_pair=(architecture.name, weights.name))


def _move_to_model_group(file: h5py.File) -> None:
    """Moves the root groups of a weights-only `file` into `model_weights`, where a complete model has them."""
    names = list(file)
    group = file.create_group("model_weights")
    group.attrs.update(file.attrs)
    for name in names:
        file.move(name, f"model_weights/{name}")


def _normalize_group_names(file: h5py.File) -> None:
    """Adds standard names to the groups of `file`. Keras 2 used backslashes on Windows, and another key before 2.15."""
    names: list[str] = []
    file.visit(names.append)
    for name in names:
        standard_name = name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
        if name.endswith("/vars") and standard_name not in file:
            file[standard_name] = file[name]


@contextmanager
def _open_loading_scope(library: ModuleType, custom_objects: Mapping[str, Any], hint: str) -> Iterator[None]:
    """Enters the scope in which `library` builds a model, and converts its errors to `InputError` with `hint`."""
    try:
        with (
            translate_resource_errors(),
            warnings.catch_warnings(action="ignore"),
            library.saving.custom_object_scope(custom_objects),
            nullcontext() if library is keras else detect_unconnected_layers(library),
        ):
            yield
    except (InputError, MachineError):
        raise
    except Exception as error:
        if match := _UNKNOWN_OBJECT_PATTERN.search(str(error)):
            raise create_unknown_object_error(match[1]) from error
        cause: BaseException = error
        while cause.__context__:  # The outer errors only repeat the model's whole configuration.
            cause = cause.__context__
        raise InputError(
            f"Keras {library.__version__} cannot load the model: {summarize_error(cause)}\n{hint}"
        ) from error


def load_keras_file(keras_file: KerasFile, user_objects: UserObjects, *, trusted: bool) -> Any:
    """Loads `keras_file` with Keras 3, or with tf_keras if Keras 1 or 2 wrote it.

    Args:
        keras_file: The file's contents. Its weights buffer is consumed.
        user_objects: The user-defined classes and functions.
        trusted: Whether to load content that could execute code or access files.

    Raises:
        InputError: If the file is corrupt, unsafe, or incompatible with the installed Keras.
    """
    library = importlib.import_module("tf_keras") if keras_file.version.startswith(("1.", "2")) else keras
    with translate_parse_errors(), h5py.File(keras_file.weights, "r+") as file:
        safety.require_safe_weights(file, trusted=trusted)
        if "model_weights" not in file and ("layer_names" in file.attrs or "layer_names0" in file.attrs):
            _move_to_model_group(file)
        is_hdf5 = "model_weights" in file
        config, custom_objects = rebuild_config(
            keras_file.config, library, user_objects, trusted=trusted, is_hdf5=is_hdf5
        )
        if is_hdf5:
            file.attrs["model_config"] = json.dumps(config)
        elif os.sep == "/":
            _normalize_group_names(file)
    with (
        _open_loading_scope(library, custom_objects, _get_load_error_hint(keras_file)),
        tempfile.TemporaryDirectory() as directory,
    ):
        if (
            keras_file.file_pair and library is not keras and not is_hdf5
        ):  # Keras 2 archives support less than its JSON.
            (path := Path(directory, "model.weights.h5")).write_bytes(keras_file.weights.getbuffer())
            model = library.models.model_from_json(json.dumps(config), custom_objects)
            model.load_weights(str(path))
            return model
        path = Path(directory, "model.h5" if is_hdf5 else "model.keras")
        if is_hdf5:
            path.write_bytes(keras_file.weights.getbuffer())
        else:
            _write_archive(path, config, keras_file)
        keras_file.weights.close()  # Frees the buffer.
        return library.models.load_model(str(path), custom_objects=custom_objects, compile=False, safe_mode=not trusted)


def _get_load_error_hint(keras_file: KerasFile) -> str:
    if keras_file.file_pair:
        return f"Check that {keras_file.file_pair[1]} contains the weights of {keras_file.file_pair[0]}."
    return f"Keras {keras_file.version} wrote the file. Load it with the Keras that wrote it, and export a SavedModel."


def _write_archive(path: Path, config: Any, keras_file: KerasFile) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": keras_file.version}))
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", keras_file.weights.getbuffer())
        for name, content in keras_file.assets.items():
            archive.writestr(name, content)


def load_hub_preset(directory: Path, user_objects: UserObjects, *, trusted: bool) -> Any:
    """Loads a `directory` from keras-hub's `save_to_preset`, which stores backbone and head weights separately."""
    backbone_weights = directory / "model.weights.h5"
    head_weights = directory / "task.weights.h5"
    hint = f"Load it with from_preset. {SAVE_AGAIN_HINT}"
    if not backbone_weights.is_file() and sharded_weights.is_index(backbone_weights.with_suffix(".json")):
        raise InputError(f"The keras-hub preset has sharded weights, which are not supported. {hint}")
    if not (backbone_weights.is_file() and head_weights.is_file()):
        raise InputError(f"The keras-hub preset lacks {backbone_weights.name} or {head_weights.name}. {hint}")
    with translate_parse_errors("A file of the keras-hub preset"):
        config, custom_objects = rebuild_config(
            read_json(directory / "task.json"), keras, user_objects, trusted=trusted
        )
        for path in (backbone_weights, head_weights):
            with h5py.File(path) as file:
                safety.require_safe_weights(file, trusted=trusted)
    with _open_loading_scope(keras, custom_objects, "Install the keras-hub that the preset's metadata.json names."):
        task = keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=not trusted)
        task.load_task_weights(str(head_weights))
        task.backbone.load_weights(str(backbone_weights))
        return task
