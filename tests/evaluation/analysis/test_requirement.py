"""Parsing of `--require`."""

import pytest

from tfrobust.evaluation.analysis.requirement import Requirement, read_requirements
from tfrobust.evaluation.metric_key import MetricKey

ALL_FORMS = (
    "ece.high<0.02, accuracy.change.low >= -1%,class:tench, Tinca tinca.accuracy>=.9,class:v1.2.accuracy.change>0"
)


def test_parses_every_form():
    assert read_requirements(ALL_FORMS) == (
        Requirement(MetricKey("ece", "high"), "<", 0.02),
        Requirement(MetricKey("accuracy", "low", is_change=True), ">=", -0.01),
        Requirement(MetricKey("accuracy", class_name="tench, Tinca tinca"), ">=", 0.9),
        Requirement(MetricKey("accuracy", is_change=True, class_name="v1.2"), ">", 0.0),
    )


def test_round_trip_through_objects_and_text():
    requirements = read_requirements(ALL_FORMS)
    assert read_requirements(requirements) == requirements
    assert read_requirements(list(map(str, requirements))) == requirements


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accuracy>=95", "95% or 0.95"),
        ("class:cat.ece<=0.1", "Unknown class metric"),
        ("accuracy=1", "cannot parse"),
        ("nll<x", "number"),
    ],
)
def test_invalid_requirement_raises(text, message):
    with pytest.raises(ValueError, match=message):
        read_requirements(text)


def test_comparison_ignores_rounding_error():
    assert Requirement.parse("accuracy.change>=-0.01").is_met_by(0.89 - 0.9)
