"""The parser of `NAME:VALUE,...`."""

import pandas as pd
import pytest

from tfrobust.core.class_values import make_class_values_parser
from tfrobust.core.parsers import make_float_parser

parse_rates = make_class_values_parser(make_float_parser(0, 1), "defect:0.05")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("defect:0.05", {"defect": 0.05}),
        (" a : 5% , b:1e-3, ", {"a": 0.05, "b": 0.001}),
        ("tench, Tinca tinca:0.1,goldfish:0.2", {"tench, Tinca tinca": 0.1, "goldfish": 0.2}),
        ("scratch:deep:0.1,4:3:0.2", {"scratch:deep": 0.1, "4:3": 0.2}),
        ({0: 0.1, "b": "0.2"}, {"0": 0.1, "b": 0.2}),
        (pd.Series({"a": 0.1}), {"a": 0.1}),
    ],
)
def test_valid_value_is_parsed_and_its_text_round_trips(value, expected):
    parsed = parse_rates(value)
    assert dict(parsed.items) == expected
    assert parse_rates(str(parsed)) == parsed
    assert parse_rates(parsed) == parsed


@pytest.mark.parametrize("value", ["", "defect", "0.05", ":0.05", "a:0.1,b", "a=0.1", "a:0,05", {}, 0.05, [0.1, 0.2]])
def test_malformed_value_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match=r"such as defect:0\.05"):
        parse_rates(value)


@pytest.mark.parametrize("value", ["a:2", "a:", "a:nan", "a:low", {"a": None}])
def test_invalid_number_is_refused_with_its_class(value):
    with pytest.raises(ValueError, match="the class 'a' has the value"):
        parse_rates(value)
