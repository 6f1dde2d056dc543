"""Builds the `export` command that a report suggests."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfrobust.config.model import ModelConfig
from tfrobust.core.model import ModelSpec
from tfrobust.evaluation.model_result import ModelResult

_BOOLEAN_FLAGS = ("mc_dropout", "trust_model", "trust_inputs", "allow_weak_classes")
_MAX_INLINE_CLASS_COUNT = 30


def can_export(model: ModelResult) -> bool:
    """Returns whether `export` supports `model`: it runs in TensorFlow, and is not an ensemble."""
    return model.spec.source is not None and model.info.is_exportable


def _list_model_flags(spec: ModelSpec) -> Iterator[str]:
    yield from spec.preprocessing.to_flags()
    for name in ("data_format", "head", "layer", "output"):
        if value := getattr(spec, name):
            yield f"--{name}={value}"


def _list_shared_flags(settings: Mapping[str, Any], sources: Mapping[str, Any]) -> Iterator[str]:
    if classes := settings.get("classes"):
        is_inline = len(classes) <= _MAX_INLINE_CLASS_COUNT and not any("," in name for name in classes)
        yield f"--classes={sources.get('classes') or (','.join(classes) if is_inline else 'CLASSES.txt')}"
    yield from (f"--ood={source}" for source in sources.get("ood", ()))
    for name in ("data_range", "ood_range") if sources.get("ood") else ("data_range",):
        if settings.get(name):
            yield f"--{name}={':'.join(f'{bound:.10g}' for bound in settings[name])}"
    for name in ("label_column", "costs", "samples", "seed"):
        if settings.get(name) not in (None, getattr(ModelConfig, name)):
            yield f"--{name}={settings[name]}"
    yield from (f"--import={module}" for module in settings.get("import", ()))
    yield from (f"--{name}" for name in _BOOLEAN_FLAGS if settings.get(name))


def join_arguments(arguments: Iterable[str]) -> str:
    """Joins `arguments` as `shlex.join` does, but quotes only the value of a flag.

    >>> join_arguments(["my model.keras", "--dataset=my data", "--quiet"])
    "'my model.keras' --dataset='my data' --quiet"
    """

    def quote_argument(argument: str) -> str:
        flag, separator, value = argument.partition("=")
        is_flag = separator and flag.startswith("--") and flag[2:].isidentifier()
        return f"{flag}={shlex.quote(value)}" if is_flag else shlex.quote(argument)

    return " ".join(map(quote_argument, arguments))


def build_export_command(
    spec: ModelSpec, candidate_count: int, settings: Mapping[str, Any], sources: Mapping[str, Any]
) -> str:
    """Returns a shell command that exports the model `spec` to a new directory.

    An uppercase placeholder, such as `MODEL_1.keras`, stands for an input that was only in memory.

    Args:
        spec: The selected model.
        candidate_count: Number of models that it was selected from on this data. The guarantee corrects for it.
        settings: The options of the run, as in `Provenance`.
        sources: The data arguments of the run, as in `Provenance`.
    """
    path = spec.path or "MODEL_1.keras"
    output_directory = "exported"
    while os.path.lexists(output_directory):
        output_directory += "_next"
    arguments = [
        os.path.join(".", path) if path.startswith("-") else path,
        f"--dataset={sources.get('dataset') or 'DATA'}",
        *_list_model_flags(spec),
        *_list_shared_flags(settings, sources),
        *([f"--candidate_count={candidate_count}"] if candidate_count > 1 else []),
        f"--out={output_directory}",
    ]
    return join_arguments(["tfrobust", "export", *arguments])
