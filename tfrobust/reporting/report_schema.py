"""The schema of `report.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrobust.core.errors import as_input_error, require_known_format
from tfrobust.core.results import Estimate, ValidityIssue
from tfrobust.evaluation.analysis.comparison import SharedValues
from tfrobust.evaluation.analysis.image_table import ImageTable, StoredImageTable
from tfrobust.evaluation.analysis.records import (
    Analysis,
    ImageList,
    ImagePrediction,
    ModelSummary,
    Ranking,
    RequirementResult,
)
from tfrobust.storage.migrations import migrate_report
from tfrobust.storage.schema import TUPLE, Codec, Field, Schema, make_dict_codec, make_list_codec

FORMAT = 2

ESTIMATE_SCHEMA = Schema(Estimate, [Field("value", "value"), Field("low", "low"), Field("high", "high")])
_ISSUE_SCHEMA = Schema(
    ValidityIssue, [Field("kind", "kind"), Field("reason", "reason"), Field("metrics", "metrics", TUPLE)]
)
_IMAGE_SCHEMA = Schema(
    ImagePrediction,
    [
        Field("position", "index"),
        Field("image", "name"),
        Field("label", "label"),
        Field("predicted", "predicted"),
        Field("confidence", "confidence"),
    ],
)
_IMAGE_LIST_SCHEMA = Schema(
    ImageList, [Field("count", "count"), Field("first", "examples", make_list_codec(_IMAGE_SCHEMA))]
)
_REQUIREMENT_SCHEMA = Schema(
    RequirementResult,
    [
        Field("requirement", "requirement"),
        Field("key", "metric_key"),
        Field("model", "model_name"),
        Field("value", "value"),
        Field("met", "is_met"),
        Field("found", "description"),
    ],
)
_RANKING_SCHEMA = Schema(
    Ranking,
    [
        Field("rank_by", "metric_key"),
        Field("ranking", "order"),
        Field("recommended", "best_model"),
        Field(
            "shared_images",
            "shared_values",
            Schema(SharedValues, [Field("images", "image_count"), Field("values", "values")]),
        ),
        Field("ties", "ties"),
        Field("trade_offs", "trade_offs"),
        Field("break_even", "break_even"),
        Field("nakajima_ranking", "nakajima_order"),
    ],
)
# A model's entry holds these fields, and beside them each key of `ModelSummary.details`.
_MODEL_SCHEMA: Schema[dict[str, Any]] = Schema(
    dict,
    [
        Field("status", "status"),
        Field("description", "description"),
        Field("metrics", "metrics", make_dict_codec(ESTIMATE_SCHEMA)),
        Field("at_common_size", "rescaled_metrics", make_dict_codec(ESTIMATE_SCHEMA)),
        Field("changes", "changes", make_dict_codec(ESTIMATE_SCHEMA)),
        Field("distrust", "validity_issues", make_list_codec(_ISSUE_SCHEMA)),
        Field("failure", "failure"),
        Field("skipped", "skip_reasons"),
        Field("notes", "notes"),
        Field("facts", "facts"),
        Field("trained_on_this_data", "has_training_leakage"),
        Field("left_out", "excluded_count"),
        Field("reused", "reused_checks"),
        Field("reused_rows", "reused_row_count"),
        Field("class_names", "class_names"),
        Field("images", "image_count"),
        Field("mistakes", "misclassifications", _IMAGE_LIST_SCHEMA),
        Field("regressions", "regressions", _IMAGE_LIST_SCHEMA),
    ],
)
_OMITTED_IF_NONE = ("images", "mistakes", "regressions")


def _decode_subset[Record](schema: Schema[Record], content: Mapping[str, Any]) -> Record:
    """Decodes the keys of `content` that are in `schema`, for an object that stores more than one record."""
    return schema.decode({field.key: content[field.key] for field in schema.fields if field.key in content})


def _encode_model(model: ModelSummary) -> dict[str, Any]:
    fields = _MODEL_SCHEMA.encode(vars(model))
    return {
        key: value for key, value in fields.items() if value is not None or key not in _OMITTED_IF_NONE
    } | model.details


def _decode_model(content: Mapping[str, Any]) -> ModelSummary:
    field_keys = {field.key for field in _MODEL_SCHEMA.fields}
    details = {key: value for key, value in content.items() if key not in field_keys}
    return ModelSummary(**_decode_subset(_MODEL_SCHEMA, content), details=details)


# The top level holds these fields, those of the ranking, `format` and `image_columns`.
_ANALYSIS_SCHEMA: Schema[dict[str, Any]] = Schema(
    dict,
    [
        Field("baseline", "baseline"),
        Field("verdict", "verdict"),
        Field("weaknesses", "weaknesses"),
        Field("nakajima_comparison", "nakajima_comparison"),
        Field("next_command", "next_command"),
        Field("next_command_notes", "next_command_notes"),
        Field("requirements", "requirement_results", make_list_codec(_REQUIREMENT_SCHEMA)),
        Field("notes", "notes"),
        Field("common_size", "common_shape", TUPLE),
        Field("suspect_labels", "suspect_labels", _IMAGE_LIST_SCHEMA),
        Field("provenance", "provenance"),
        Field("models", "models", make_dict_codec(Codec(_encode_model, _decode_model))),
        Field("thumbnails", "thumbnails", Codec(dict, lambda pngs: {int(index): png for index, png in pngs.items()})),
    ],
)


def serialize_analysis(analysis: Analysis) -> dict[str, Any]:
    """Returns the content of `report.json` for `analysis`, as a deep copy that holds only JSON types."""
    # Format 2 requires an images.csv, which a report that was read from format 1 does not have.
    header = {"format": FORMAT, "image_columns": analysis.image_table.dtypes} if analysis.image_table else {"format": 1}
    content = header | _RANKING_SCHEMA.encode(analysis.ranking) | _ANALYSIS_SCHEMA.encode(vars(analysis))
    return json.loads(json.dumps(content))


def deserialize_analysis(content: Mapping[str, Any], image_table: ImageTable | StoredImageTable | None) -> Analysis:
    """Inverts `serialize_analysis`. The per-image results are not in `content`, so they are passed as `image_table`."""
    ranking = _decode_subset(_RANKING_SCHEMA, content)
    return Analysis(**_decode_subset(_ANALYSIS_SCHEMA, content), ranking=ranking, image_table=image_table)


def read_analysis(path: Path) -> Analysis:
    """Reads the `report.json` at `path`, of format 1 or 2.

    Raises:
        InputError: The file is missing or malformed, or its format is newer than `FORMAT`.
    """
    with as_input_error(f"{path} is not a readable report"):
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format"], FORMAT)
        if content["format"] == 1:
            return deserialize_analysis(migrate_report(content), None)
        return deserialize_analysis(content, StoredImageTable(path.with_name("images.csv"), content["image_columns"]))
