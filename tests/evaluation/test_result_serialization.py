"""The cached form of a check's result."""

import json

import numpy as np

from tfrobust.core.results import CheckResult, Estimate, ValidityIssue
from tfrobust.evaluation.result_serialization import deserialize_check_result, serialize_check_result

RESULT = CheckResult(
    estimates={"accuracy": Estimate(np.float32(0.5), 0.25, 0.75)},
    details={"curve": [1, 2]},
    validity_issues=(ValidityIssue("hidden_gradients", "a reason", ("radius_l2",)),),
    notes=("A note.",),
    skip_reason="a skip reason",
)
CONTENT = {
    "estimates": {"accuracy": [0.5, 0.25, 0.75]},
    "details": {"curve": [1, 2]},
    "validity_issues": [{"kind": "hidden_gradients", "reason": "a reason", "metrics": ["radius_l2"]}],
    "notes": ["A note."],
    "skip_reason": "a skip reason",
}


def test_serialized_form():
    assert json.loads(json.dumps(serialize_check_result(RESULT))) == CONTENT


def test_deserialization_restores_every_field():
    assert vars(deserialize_check_result({}, CONTENT)) == vars(RESULT)
