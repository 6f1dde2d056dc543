"""Loads `.keras`, `.h5` and SavedModel files, from Keras 2.0 onward, without executing code from them."""

import dataclasses
import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfrobust import layers, losses  # noqa: F401  Importing them registers them with Keras.
from tfrobust.backends.model_files import find_latest_version
from tfrobust.backends.tensorflow.loading import json_architecture, keras_files, sharded_weights
from tfrobust.backends.tensorflow.loading.keras_allowlist import UserObjects
from tfrobust.backends.tensorflow.loading.keras_files import (
    CORRUPT_FILE_HINT,
    SAVE_AGAIN_HINT,
    KerasFile,
    filter_model_files,
)
from tfrobust.backends.tensorflow.loading.saved_model import load_saved_model
from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.training_record import TrainingRecord, get_attached_record
from tfrobust.storage.export_record import read_export_record


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A model in memory, and the metadata of its files.

    Attributes:
        model: A Keras model or a loaded SavedModel.
        training: The record of the tfrobust training run that produced it, if any.
        export: The export record, if it is a tfrobust export.
        loss_head: The head that its tfrobust loss implies.
        files: The files or directories that it was read from.
        notes: Notes for the report.
    """

    model: Any
    training: TrainingRecord | None = None
    export: ExportRecord | None = None
    loss_head: str | None = None
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def load_tensorflow_model(source: Any, imports: Sequence[str] = (), trusted: bool = False) -> LoadedModel:
    """Loads a Keras model or a SavedModel.

    Args:
        source: The path of a model file or directory, or a model in memory, which is wrapped unchanged.
        imports: The names or `.py` paths of the modules that define the model's custom classes and functions.
        trusted: Whether to load content that could execute code or access files.

    Raises:
        InputError: If `source` is missing, corrupt, unsafe, or not a model.
    """
    if not isinstance(source, str | os.PathLike):
        return LoadedModel(source, get_attached_record(source))
    user_objects = import_objects(imports)
    path = Path(source).expanduser()
    with as_input_error(f"{path} cannot be read"):
        if path.is_dir():
            return _load_directory(path, user_objects, trusted)
        if not path.is_file():
            raise InputError(f"{path} does not exist. Check the path.")
        return _load_file(path, user_objects, trusted)


def import_objects(modules: Sequence[str]) -> UserObjects:
    """Imports `modules`, given by name or `.py` path, and returns the classes and functions that they define."""
    objects = {}
    packages = set()
    for name in modules:
        path = Path(name).expanduser()
        if path.suffix == ".py" and not path.is_file():
            raise InputError(f"Cannot import {name}: the file does not exist. Check the path.")
        directory, module_name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
        sys.path.insert(0, str(directory.resolve()))
        try:
            with as_input_error(f"Cannot import {name}", "Pass a module name or a .py path as --import=MODULE."):
                importlib.invalidate_caches()
                module = importlib.import_module(module_name)
        finally:
            sys.path.remove(str(directory.resolve()))
        if path.suffix == ".py" and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
            raise InputError(f"Cannot import {name}: the name {module_name} resolves to {module}. Rename your file.")
        packages.add(module.__name__.partition(".")[0])
        for key, value in vars(module).items():
            is_local_function = inspect.isfunction(value) and value.__module__.startswith(module.__name__)
            if is_local_function or (inspect.isclass(value) and hasattr(value, "get_config")):
                objects[key] = value
    return UserObjects(objects, frozenset(packages))


def _load_file(path: Path, user_objects: UserObjects, trusted: bool) -> LoadedModel:
    """Loads the file at `path`. The format is detected from its content, since Keras 2 wrote HDF5 under any name."""
    if path.name == "saved_model.pb":
        return _load_saved_model(path.parent, trusted)
    if sharded_weights.is_index(weights := sharded_weights.resolve_index(path)):
        return _load_pair(json_architecture.find_architecture(weights), weights, user_objects, trusted)
    with path.open("rb") as file:
        header = file.read(4096)
    if header.startswith(b"PK"):
        return _load_keras(keras_files.read_archive(path), path, user_objects, trusted)
    if header.startswith(b"\x89HDF"):
        if not json_architecture.is_weights_only(path):
            return _load_keras(keras_files.read_hdf5(path), path, user_objects, trusted)
        if path.name in ("model.weights.h5", "task.weights.h5") and _is_keras_directory(path.parent):
            return _load_directory(path.parent, user_objects, trusted)
        return _load_pair(json_architecture.find_architecture(path), path, user_objects, trusted)
    if json_architecture.is_architecture(path):
        if path.name in ("config.json", "task.json") and _is_keras_directory(path.parent):
            return _load_directory(path.parent, user_objects, trusted)
        return _load_pair(path, json_architecture.find_weights(path), user_objects, trusted)
    raise InputError(_describe_unsupported_file(path, header))


def _describe_unsupported_file(path: Path, header: bytes) -> str:
    if header.startswith(b"version https://git-lfs"):
        return "The file is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository."
    if header.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "The file is a web page, not the model itself. Download the raw file."
    if path.suffix in (".index", ".ckpt") or ".data-" in path.name:
        return f"The file is a checkpoint, which contains only weights. {SAVE_AGAIN_HINT}"
    if b"modelTopology" in header or b"weightsManifest" in header:
        return "The file is a TensorFlow.js model. Pass the Keras model or SavedModel that it was converted from."
    problem = "not" if header else "empty, not"
    return f"The file is {problem} a .keras, .h5, SavedModel, .tflite or .onnx file. {SAVE_AGAIN_HINT}"


def _is_keras_directory(directory: Path) -> bool:
    return all((directory / name).is_file() for name in keras_files.ARCHIVE_MEMBERS)


def _load_directory(directory: Path, user_objects: UserObjects, trusted: bool) -> LoadedModel:
    if (directory / "model.keras").is_file():
        return _load_file(directory / "model.keras", user_objects, trusted)
    if (directory / "task.json").is_file() and (directory / "metadata.json").is_file():
        return LoadedModel(keras_files.load_hub_preset(directory, user_objects, trusted=trusted), files=(directory,))
    if _is_keras_directory(directory):
        return _load_keras(keras_files.read_unzipped(directory), directory, user_objects, trusted)
    if (directory / "saved_model.pb").is_file():
        return _load_saved_model(directory, trusted)
    if version := find_latest_version(directory):
        return _load_saved_model(version, trusted)
    if len(architectures := json_architecture.find_architectures(directory)) == 1:
        return _load_pair(architectures[0], json_architecture.find_weights(architectures[0]), user_objects, trusted)
    candidates = filter_model_files(
        path.relative_to(directory).as_posix() for path in (*directory.glob("*"), *directory.glob("*/*.pb"))
    )
    example = f", such as {directory / candidates[0]}" if candidates else ""
    raise InputError(f"The directory has no saved_model.pb or model.keras. Pass the model's path{example}.")


def _load_saved_model(directory: Path, trusted: bool) -> LoadedModel:
    with as_input_error("The directory is not a readable SavedModel", CORRUPT_FILE_HINT):
        export = read_export_record(directory)
        return LoadedModel(load_saved_model(directory, trusted=trusted), export=export, files=(directory,))


def _load_keras(keras_file: KerasFile, path: Path, user_objects: UserObjects, trusted: bool) -> LoadedModel:
    with keras_files.translate_parse_errors():
        loss_head = _get_serialized_loss_head(keras_file.loss)
    model = keras_files.load_keras_file(keras_file, user_objects, trusted=trusted)
    return LoadedModel(model, keras_file.training, loss_head=loss_head, files=(path,))


def _get_serialized_loss_head(loss: Any) -> str | None:
    """Returns the head of a serialized tfrobust `loss`. An `.h5` file stores the registered name as `class_name`."""
    if isinstance(loss, list) and len(loss) == 1:
        [loss] = loss
    if not isinstance(loss, dict):
        return None
    return losses.get_head_from_config({"registered_name": loss.get("class_name")} | loss)


def _load_pair(architecture: Path, weights: Path, user_objects: UserObjects, trusted: bool) -> LoadedModel:
    keras_file = keras_files.read_pair(architecture, weights, trusted=trusted)
    model = keras_files.load_keras_file(keras_file, user_objects, trusted=trusted)
    note = f"The architecture is from {architecture.name}, and the weights are from {weights.name}."
    return LoadedModel(model, files=(architecture, *sharded_weights.list_weight_files(weights)), notes=(note,))
