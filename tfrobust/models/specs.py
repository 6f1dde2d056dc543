"""Builds a `ModelSpec` for each model that a user passes, with a unique name and that model's options."""

import contextlib
import os
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrobust.backends.model_files import find_latest_version
from tfrobust.config.model import ModelConfig
from tfrobust.core.errors import InputError
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.model import ModelInfo, ModelSpec
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.core.training_record import TrainingRecord, get_attached_record
from tfrobust.storage.export_record import read_export_record
from tfrobust.storage.training_record import read_training_record

_MAX_JSON_SIZE = 64 * 2**20


def _generate_candidate_names(source: Any) -> Iterator[str]:
    """Yields names for `source`, shortest first: a path's stem, then its file name, then both with more parents."""
    if not isinstance(source, str | os.PathLike):
        yield str(getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__))
        return
    path = Path(os.path.abspath(source))
    stem_path = path if path.is_dir() else path.with_name(path.stem)
    for depth in range(1, len(path.parts)):
        yield "/".join(stem_path.parts[-depth:])
        yield "/".join(path.parts[-depth:])


def make_unique_name(name: str, existing_names: Collection[str]) -> str:
    """Returns `name`, with a numeric suffix if it is in `existing_names`.

    >>> make_unique_name("model", ["model", "model (2)"])
    'model (3)'
    """
    candidates = (name, *(f"{name} ({index + 2})" for index in range(len(existing_names))))
    return next(candidate for candidate in candidates if candidate not in existing_names)


def assign_names(sources: Any) -> dict[str, Any]:
    """Returns `sources`, which is one source, a list or a dict, as a dict with unique names, in the same order."""
    if isinstance(sources, Mapping):
        names = list(map(str, sources))
        sources = list(sources.values())
    else:
        sources = list(sources) if isinstance(sources, list | tuple | Iterator) else [sources]
        candidate_lists = [list(dict.fromkeys(_generate_candidate_names(source))) or ["model"] for source in sources]
        name_counts = Counter(name for candidates in candidate_lists for name in candidates)
        names = [
            next((name for name in candidates if name_counts[name] == 1), candidates[0])
            for candidates in candidate_lists
        ]
    if not sources:
        raise InputError("Expected at least one model, got none.")
    sources_by_name: dict[str, Any] = {}
    for name, source in zip(names, sources, strict=True):
        sources_by_name[make_unique_name(name.encode(errors="replace").decode(), sources_by_name)] = source
    return sources_by_name


def build_model_specs(models: Any, config: ModelConfig) -> list[ModelSpec]:
    """Returns a spec for each of `models`, which is one model or path, a list of them, or a dict of them by name.

    Raises:
        InputError: A per-model option in `config` has neither one value nor one for each model.
    """
    sources = assign_names(models)

    def build_spec(model_index: int, name: str) -> ModelSpec:
        def get_option(option_name: str) -> Any:
            values = getattr(config, option_name)
            if len(values) not in (0, 1, len(sources)):
                raise InputError(
                    f"--{option_name} has {len(values)} values for {len(sources)} model(s). Pass one value, or one for "
                    "each model."
                )
            return values[model_index % len(values)] if values else None

        preprocessing = Preprocessing(
            size=get_option("image_size"),
            resize=get_option("resize"),
            fit=get_option("fit"),
            range=get_option("input_range"),
            mean=get_option("input_mean"),
            std=get_option("input_std"),
            channel_order=get_option("channel_order"),
        )
        return ModelSpec(
            source=sources[name],
            name=name,
            preprocessing=preprocessing,
            class_names=config.classes,
            data_format=get_option("data_format"),
            head=get_option("head"),
            layer=get_option("layer"),
            output=get_option("output"),
            mc_dropout=config.mc_dropout,
            sample_count=config.samples,
            seed=config.seed,
            batch_size=config.batch_size,
            imports=config.imports,
            trust_model=config.trust_model,
        )

    return [build_spec(model_index, name) for model_index, name in enumerate(sources)]


def get_specified_preprocessing(spec: ModelSpec, info: ModelInfo) -> Preprocessing:
    """Returns the part of `spec.preprocessing` that applies to the model `info`. An export normalizes by itself."""
    specified = spec.preprocessing
    return Preprocessing(size=specified.size, resize=specified.resize, fit=specified.fit) if info.export else specified


def read_stored_data_range(specs: Collection[ModelSpec]) -> Bounds | None:
    """Returns the `--data_range` that the models in `specs` were trained or exported with, unless they disagree.

    The range is needed to read the dataset, which happens before any model is opened. Opening a model reports an
    invalid file, so such a file is ignored here.
    """
    records: list[TrainingRecord | ExportRecord | None] = [get_attached_record(spec.source) for spec in specs]
    for path in (Path(spec.path).expanduser() for spec in specs if spec.path):
        with contextlib.suppress(InputError, OSError):
            records.append(read_export_record(path) or read_export_record(find_latest_version(path) or path))
        archive_path = path / "model.keras" if os.path.isdir(path) else path
        with contextlib.suppress(Exception), zipfile.ZipFile(archive_path) as archive:
            if all(member.file_size <= _MAX_JSON_SIZE for member in archive.infolist() if ".json" in member.filename):
                records.append(read_training_record(archive))
    data_ranges = {record.data_range for record in records if record and record.data_range}
    return data_ranges.pop() if len(data_ranges) == 1 else None
