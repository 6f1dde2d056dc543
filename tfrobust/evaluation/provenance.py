"""Records when, with which versions, and on which inputs a check ran."""

import datetime
import os
import sys
from collections.abc import Mapping
from typing import Any

from tfrobust.evaluation.analysis.records import Provenance
from tfrobust.evaluation.config import EvaluationConfig
from tfrobust.evaluation.data import EvaluationData

_VERSIONED_PACKAGES = ("tfrobust", "tensorflow", "keras", "onnxruntime")


def _get_source_name(source: Any) -> str | None:
    """Returns `source` as text if it is a name or a path, and None if it is an object in memory."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def build_provenance(
    config: EvaluationConfig,
    data: EvaluationData,
    *,
    dataset: Any,
    validation: Any,
    classes: Any,
    ood_sources: Mapping[str, Any],
) -> Provenance:
    """Returns the provenance section of a report. The keyword arguments are the inputs as the user passed them."""
    classes_path = _get_source_name(classes)
    return {
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {name: sys.modules[name].__version__ for name in _VERSIONED_PACKAGES if name in sys.modules},
        "dataset": data.test.name,
        "images": len(data.test),
        "checks": config.check_names,
        "settings": config.to_json(),
        "notes": data.notes,
        "sources": {
            "dataset": _get_source_name(dataset),
            "validation": _get_source_name(validation),
            "classes": classes_path if classes_path and os.path.isfile(classes_path) else None,
            "ood": [name for source in ood_sources.values() if (name := _get_source_name(source))],
        },
    }
