"""The JSON form of a `CheckResult` in the result cache. Its keys are independent of the dataclasses' field names."""

from collections.abc import Mapping
from typing import Any

from tfrobust.core.results import CheckResult, Estimate, Table, ValidityIssue


def serialize_check_result(result: CheckResult) -> dict[str, Any]:
    """Returns all of `result` as JSON, except its table, which the cache stores as arrays."""
    return {
        "estimates": {
            key: [float(estimate.value), float(estimate.low), float(estimate.high)]
            for key, estimate in result.estimates.items()
        },
        "details": dict(result.details),
        "validity_issues": [
            {"kind": issue.kind, "reason": issue.reason, "metrics": list(issue.metrics)}
            for issue in result.validity_issues
        ],
        "notes": list(result.notes),
        "skip_reason": result.skip_reason,
    }


def deserialize_check_result(table: Table, content: Mapping[str, Any]) -> CheckResult:
    """Restores a result from its `table` and the `content` that `serialize_check_result` returned."""
    return CheckResult(
        table=table,
        estimates={key: Estimate(value, low, high) for key, (value, low, high) in content["estimates"].items()},
        details=content["details"],
        validity_issues=tuple(
            ValidityIssue(issue["kind"], issue["reason"], tuple(issue["metrics"]))
            for issue in content["validity_issues"]
        ),
        notes=tuple(content["notes"]),
        skip_reason=content["skip_reason"],
    )
