"""Parsing and formatting of metric keys."""

import pytest

from tfrobust.evaluation.metric_key import MetricKey, parse_base_key


@pytest.mark.parametrize(
    ("text", "key", "column_name"),
    [
        ("ece", MetricKey("ece"), "ece"),
        ("ece.high", MetricKey("ece", "high"), "ece_high"),
        ("radius_l2.change", MetricKey("radius_l2", is_change=True), "radius_l2_change"),
        ("accuracy.change.low", MetricKey("accuracy", "low", is_change=True), "accuracy_change_low"),
        ("class:cat.f1.low", MetricKey("f1", "low", class_name="cat"), "class:cat.f1_low"),
    ],
)
def test_parse_and_format(text, key, column_name):
    assert MetricKey.parse(text) == key
    assert str(key) == text
    assert key.column_name == column_name


def test_class_name_may_contain_separators():
    assert MetricKey.parse("class:v1.2, a:b.accuracy.low") == MetricKey("accuracy", "low", class_name="v1.2, a:b")


@pytest.mark.parametrize("text", ["acuracy", "acuracy.low", "accuracy.lo"])
def test_unknown_key_suggests_nearest_metric(text):
    with pytest.raises(ValueError, match="Did you mean 'accuracy'"):
        MetricKey.parse(text)


@pytest.mark.parametrize("text", ["accuracy.low", "accuracy.change", "class:cat.recall.low"])
def test_parse_base_key_rejects_suffix(text):
    with pytest.raises(ValueError, match="without a suffix"):
        parse_base_key(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("recall", "Expected class:NAME.recall"), ("class:cat.ece", "class metric"), ("class:cat.recal", "mean 'recall'")],
)
def test_metric_must_match_its_prefix(text, message):
    with pytest.raises(ValueError, match=message):
        MetricKey.parse(text)


@pytest.mark.parametrize("class_name", ["low", "a.change", "a.f1", "img.png"])
def test_class_name_may_resemble_a_key(class_name):
    assert MetricKey.parse(f"class:{class_name}.f1.low") == MetricKey("f1", "low", class_name=class_name)
