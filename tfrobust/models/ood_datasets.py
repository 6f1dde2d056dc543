"""Opens the out-of-distribution (OOD) datasets that `--ood` names, for `check` and `export`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.config.model import ModelConfig
from tfrobust.core.errors import InputError
from tfrobust.core.parsers import split_paths
from tfrobust.core.redaction import is_absolute_path
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source
from tfrobust.models.specs import assign_names, make_unique_name


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _may_be_single_image(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.ndim < 3 or (value.ndim == 3 and value.shape[2] <= 4))


def parse_ood_sources(ood: Any) -> Mapping[str, Any]:
    """Returns `ood`, which is None, one source, a list of them, comma-separated text or a dict, as sources by name."""
    if ood is None or isinstance(ood, Mapping):
        return ood or {}
    if isinstance(ood, str):
        sources: Any = split_paths(ood)
    elif isinstance(ood, os.PathLike):
        sources = [ood]
    elif isinstance(ood, list) or (isinstance(ood, tuple) and all(map(_is_path, ood[:1]))):
        sources = ood
    else:
        return {"the unknown images": ood}
    if any(map(_may_be_single_image, sources)):
        raise InputError(
            "ood is a list of arrays that could be either images or datasets. Stack the images into one array, or "
            "name each dataset in a dict."
        )
    names = (
        os.fspath(source) if _is_path(source) else f"unknown set {index + 1}" for index, source in enumerate(sources)
    )
    return _shorten_names(dict(zip(names, sources, strict=True)))


def _shorten_names(sources: Mapping[str, Any]) -> dict[str, Any]:
    """Renames each absolute path to its last components, as for a model, because names are stored in results."""
    renamed_sources: dict[str, Any] = {}
    for short_name, name in assign_names(list(sources)).items() if sources else ():
        new_name = make_unique_name(short_name if is_absolute_path(name) else name, renamed_sources)
        renamed_sources[new_name] = sources[name]
    return renamed_sources


def open_ood_sets(ood: Any, config: ModelConfig, test_set: ImageDataset) -> dict[str, ImageDataset]:
    """Returns the unlabeled datasets of `ood` by name. One with an ambiguous pixel range takes that of `test_set`."""

    def open_ood_set(name: str, source: Any) -> ImageDataset:
        opened_source = open_source(
            source,
            config.ood_range,
            name=name,
            labeled=False,
            range_flag="ood_range",
            fallback_range=test_set.data_range,
        )
        return opened_source.read("unknown").sample(config.limit, config.seed)

    return {name: open_ood_set(name, source) for name, source in parse_ood_sources(ood).items()}
