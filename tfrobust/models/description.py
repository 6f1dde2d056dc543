"""Describes a model's resolved preprocessing and classes, and the origin of each choice."""

import itertools

from tfrobust.core.model import ModelInfo, ModelSpec
from tfrobust.core.preprocessing import Preprocessing, format_shape
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.class_mapping import ClassMapping
from tfrobust.models.specs import get_specified_preprocessing


def _format_floats(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def describe_inputs(
    spec: ModelSpec, info: ModelInfo, preprocessing: Preprocessing, mapping: ClassMapping, dataset: ImageDataset
) -> str:
    """Returns one line on how `preprocessing` and `mapping` adapt `dataset` to the model `info`."""
    sources = {"user-specified": get_specified_preprocessing(spec, info), "from the model": info.preprocessing}

    def find_origin(*field_names: str, fallback: str = "default") -> str:
        origins = (origin for origin, source in sources.items() if any(getattr(source, name) for name in field_names))
        return next(origins, fallback)

    shape = format_shape(info.shape)
    if dataset.stored_shape is None or dataset.stored_shape[:2] != info.shape[:2]:
        resizing = f"{preprocessing.resize}, {preprocessing.fit}, {find_origin('resize', 'fit')}"
        clauses = [f"images resized to {shape} ({resizing})"]
    else:
        clauses = [f"images of {shape}, not resized"]
    if info.layout and (spec.data_format or info.layout.data_format != "channels_last"):
        origin = "user-specified" if spec.data_format else find_origin("data_format", fallback="from the input shape")
        clauses.append(f"input layout {info.layout.data_format} ({origin})")

    min_value, max_value = preprocessing.range or (0, 1)
    steps = [(f"pixels from {min_value:g} to {max_value:g}", find_origin("range", fallback="from the dataset"))]
    if preprocessing.channel_order == "bgr":
        steps.append(("in BGR order", find_origin("channel_order")))
    if preprocessing.mean:
        steps.append((f"minus {_format_floats(preprocessing.mean)}", find_origin("mean")))
    if preprocessing.std:
        steps.append((f"divided by {_format_floats(preprocessing.std)}", find_origin("std")))
    groups = itertools.groupby(steps, key=lambda step: step[1])
    clauses.append(" ".join(f"{' '.join(text for text, _ in group)} ({origin})" for origin, group in groups))
    return "; ".join([*clauses, f"{info.class_count:,} classes {mapping.origin}", f"{info.head} head"])


def list_preprocessing_notes(spec: ModelSpec, info: ModelInfo) -> tuple[str, ...]:
    """Returns a note if the normalization in `spec` is ignored, or overrides the one that the model `info` stores."""
    specified = spec.preprocessing
    stored_range = info.preprocessing.range
    has_other_range = specified.range not in (None, stored_range)
    if info.export and (has_other_range or specified.mean or specified.std or specified.channel_order):
        return ("An export normalizes its inputs itself, so the specified pixel range is not applied.",)
    if stored_range and has_other_range:
        return (f"The specified pixel range overrides the model's stored {stored_range[0]:g}:{stored_range[1]:g}.",)
    return ()
