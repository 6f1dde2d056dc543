"""Reads the class names and preprocessing in a model file's key-value metadata. All text is parsed as data."""

import ast
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.model import ModelSpec
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.data.class_names import MAX_FILE_BYTES, read_class_names

Properties = Mapping[str, Any]
BYTE_RANGE = (0.0, 255.0)
_NAME_KEYS = ("names", "class_names", "id2label", "labels", "classes", "class_labels", "categories")
_MEAN_KEYS = ("customvision.preprocess.normalizemean", "image_mean", "input_mean", "mean")
_STD_KEYS = ("customvision.preprocess.normalizestd", "image_std", "input_std", "std")
_NOMINAL_RANGES = {
    "nominalrange_0_255": BYTE_RANGE,
    "nominalrange_16_235": (16.0, 235.0),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (-1.0, 1.0),
}


def parse_literal(text: str) -> Any:
    """Parses JSON, or the `repr` of a Python list or dictionary. Names and calls in it raise `ValueError`."""
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_FILE_BYTES:,}")
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return ast.literal_eval(text)


def split_label_lines(text: str) -> list[str]:
    """Returns one name for each line of a label file, without the index prefixes of "0 cat", "1 dog"."""
    lines = [line.strip() for line in text.rstrip().split("\n")]
    matches = [re.fullmatch(rf"{index}[\s:,]+(.+)", line) for index, line in enumerate(lines)]
    if all(matches):
        return [match[1] for match in matches if match]
    return [line or f"unnamed {index}" for index, line in enumerate(lines)]


def read_embedded_names(properties: Properties, spec: ModelSpec) -> tuple[str, ...]:
    """Returns the class names in `properties`. They are not read if `--classes` replaces them."""
    for key, value in _select_values(properties, () if spec.class_names else _NAME_KEYS):
        with as_input_error(f"The model's metadata {key!r} is not a list of class names", "Pass --classes."):
            if isinstance(value, str) and value.lstrip().startswith(("[", "{", "(")):
                value = parse_literal(value.strip())
            elif isinstance(value, str) and re.search("[\n,]", value.strip()):
                value = split_label_lines(value) if "\n" in value.strip() else value.split(",")
            if isinstance(value, Mapping | list | tuple):  # Any other value is a count or a description.
                try:
                    return read_class_names(value)
                except InputError as error:
                    raise ValueError(error.message.replace("--classes", "it").partition(". ")[0]) from error
    return ()


def read_embedded_preprocessing(properties: Properties, spec: ModelSpec) -> Preprocessing:
    """Returns the preprocessing in ONNX's `Image.*` keys, or in those of Azure Custom Vision or Ultralytics."""
    texts = {key.lower(): str(value).strip().lower() for key, value in properties.items()}
    is_ultralytics = texts.get("author") == "ultralytics" and texts.get("task") == "classify"
    is_cropped = is_ultralytics or texts.get("customvision.preprocess.cropmethod") == "fullimageshorterside"
    target_size = " ".join(texts.get(f"customvision.preprocess.target{axis}", "") for axis in ("height", "width"))
    lengths = [int(digits) for digits in re.findall(r"[1-9]\d{0,4}", texts.get("imgsz", target_size))]
    pixel_range = _NOMINAL_RANGES.get(texts.get("image.nominalpixelrange", ""), (0.0, 1.0) if is_ultralytics else None)
    embedded = Preprocessing(
        size=(lengths[0], lengths[1]) if len(lengths) == 2 else None,
        fit="crop" if is_cropped else None,
        range=pixel_range,
        channel_order="bgr" if texts.get("image.bitmappixelformat") == "bgr8" else None,
    )
    try:
        return _add_normalization(embedded, properties, spec.preprocessing)
    except InputError:
        if not spec.preprocessing.range:
            raise
        return embedded


def _select_values(properties: Properties, keys: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Returns the entries of `properties` that have one of `keys`, in the order of `keys`, ignoring case."""
    values = {key.lower(): value for key, value in properties.items()}
    return [(key, values[key]) for key in keys if key in values]


def _read_numbers(properties: Properties, keys: tuple[str, ...], default: float) -> np.ndarray:
    for key, value in _select_values(properties, keys):
        with as_input_error(f"The model's metadata {key!r} is not a list of numbers", "Pass --input_range."):
            if isinstance(value, str):
                value = re.findall(r"[^\s,\[\]()]+", value)
            return np.array(value, float).ravel()
    return np.array([default])


def _add_normalization(embedded: Preprocessing, properties: Properties, specified: Preprocessing) -> Preprocessing:
    """Adds (x − mean) / std to `embedded`. If all channels share it, it becomes part of the pixel range."""
    mean = _read_numbers(properties, _MEAN_KEYS, 0.0)
    std = _read_numbers(properties, _STD_KEYS, 1.0)
    if not ({len(mean), len(std)} <= {1, 3} and np.isfinite([*mean, *std]).all() and (std > 0).all()):
        raise InputError(
            f"The model's metadata has mean={mean.tolist()} and std={std.tolist()}. Expected 1 or 3 finite values "
            "each, with std > 0. Pass --input_range, with --input_mean and --input_std if the model needs them."
        )
    if not mean.any() and (std == 1).all():
        return embedded
    pixel_range = embedded.range or (BYTE_RANGE if max(*mean, *std) > 1 else (0.0, 1.0))
    if np.ptp(mean) == np.ptp(std) == 0 and not (specified.mean or specified.std):
        low, high = (float(f"{(bound - mean[0]) / std[0]:.6g}") for bound in pixel_range)
        return dataclasses.replace(embedded, range=(low, high))
    if specified.range == pixel_range:  # `Preprocessing.over` would keep the normalization that the flag replaces.
        return dataclasses.replace(embedded, range=pixel_range)
    return dataclasses.replace(embedded, range=pixel_range, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
