"""The schema of `monitor.json`."""

from collections.abc import Mapping
from typing import Any

from tfrobust.evaluation.guarantees import GuaranteeResult, MissRateResult
from tfrobust.monitoring.analysis import MonitorResult
from tfrobust.monitoring.class_recall import ClassRecall
from tfrobust.monitoring.drift_result import DriftResult, HistogramBin
from tfrobust.storage.schema import Field, Schema, make_dict_codec, make_list_codec

FORMAT = 2  # There is no monitor.json of format 1.

_BIN_SCHEMA = Schema(HistogramBin, [Field("name", "name"), Field("before", "before"), Field("now", "now")])
_DRIFT_SCHEMA = Schema(
    DriftResult,
    [
        Field("distance", "distance"),
        Field("limit", "limit"),
        Field("shifted", "shifted"),
        Field("change", "change"),
        Field("shares", "shares", make_list_codec(_BIN_SCHEMA)),
    ],
)
_CLASS_SCHEMA = Schema(
    ClassRecall,
    [
        Field("name", "name"),
        Field("image_count", "image_count"),
        Field("accepted_count", "accepted_count"),
        Field("correct_count", "correct_count"),
    ],
)
_MISS_RATE_SCHEMA = Schema(
    MissRateResult,
    [
        Field("name", "name"),
        Field("status", "status"),
        Field("max_miss_rate", "max_miss_rate"),
        Field("image_count", "image_count"),
        Field("miss_count", "miss_count"),
        Field("low", "low"),
        Field("high", "high"),
    ],
)
_GUARANTEE_SCHEMA = Schema(
    GuaranteeResult,
    [
        Field("status", "status"),
        Field("max_error", "max_error"),
        Field("accepted", "accepted"),
        Field("wrong", "wrong"),
        Field("low", "low"),
        Field("high", "high"),
        Field("broken_classes", "broken_classes"),
        Field("error_status", "error_status"),
        Field("miss_rates", "miss_rates", make_list_codec(_MISS_RATE_SCHEMA)),
    ],
)
_RESULT_SCHEMA = Schema(
    MonitorResult,
    [
        Field("export", "export_name"),
        Field("dataset", "dataset_name"),
        Field("shifted", "has_drift"),
        Field("count", "input_count"),
        Field("distinct", "unique_count"),
        Field("accepted_share", "acceptance_rate"),
        Field("accepted_share_before", "reference_acceptance_rate"),
        Field("refused", "abstention_counts"),
        Field("tolerance", "tolerance"),
        Field("tests", "drift_tests", make_dict_codec(_DRIFT_SCHEMA)),
        Field("promise", "guarantee", _GUARANTEE_SCHEMA),
        Field("classes", "class_recalls", make_list_codec(_CLASS_SCHEMA)),
        Field("notes", "notes"),
        Field("strangest", "outliers"),
        Field("verdict", "verdict"),
    ],
)


def serialize_monitor_result(result: MonitorResult) -> dict[str, Any]:
    """Returns the content of `monitor.json` for `result`."""
    return {"format": FORMAT, **_RESULT_SCHEMA.encode(result)}


def deserialize_monitor_result(content: Mapping[str, Any]) -> MonitorResult:
    """Returns the result that `content`, the content of a `monitor.json`, stores."""
    return _RESULT_SCHEMA.decode({key: value for key, value in content.items() if key != "format"})
