"""The forms of `--costs`, and the cost matrix that each resolves to."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from tfrobust.config.model import ModelConfig
from tfrobust.core.errors import InputError
from tfrobust.core.hashing import compute_digest

CLASS_NAMES = ("defect", "ok")
MATRIX = [[0, 20], [1.5, 0]]


def resolve_costs(value, class_names=CLASS_NAMES):
    return ModelConfig(costs=value).costs.resolve_matrix(class_names, len(class_names) or 2).tolist()


def write_file(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "costs.csv"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    "value",
    [
        "Defect:20,ok:1.5",
        {"ok": 1.5, 0: 20},
        pd.Series({"ok": 1.5, "defect": 20}),
        MATRIX,
        np.array(MATRIX),
        pd.DataFrame(MATRIX),
        pd.DataFrame([[1.5, 0], [0, 20]], index=["ok", "defect"], columns=["defect", "ok"]),
        pd.DataFrame([[0, 1.5], [20, 0]], columns=["ok", "defect"]),
        pd.DataFrame({"true": ["ok", "defect"], "defect": [1.5, 0], "ok": [0, 20]}),
        pd.DataFrame({"class": ["ok", "defect"], "cost": [1.5, 20]}),
    ],
)
def test_python_value_resolves_to_the_matrix(value):
    assert resolve_costs(value) == MATRIX


def test_unlisted_classes_cost_1():
    assert resolve_costs("b:5", ("a", "b", "c")) == [[0, 1, 1], [5, 0, 5], [1, 1, 0]]


def test_correct_prediction_may_have_a_cost():
    assert resolve_costs([[2, 20], [1, 0]]) == [[2, 20], [1, 0]]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(",defect,ok\ndefect,0,20\nok,1.5,0\n", id="pandas"),
        pytest.param("true \\ predicted,ok,defect\r\nok,0,1.5\r\ndefect,20,0\r\n", id="reordered"),
        pytest.param('"defect","ok"\n"defect",0,20\n"ok",1.5,0\n', id="no_corner_cell"),
        pytest.param("sep=;\n;defect;ok\ndefect;0;20\nok;1,5;0\n", id="decimal_comma"),
        pytest.param("Costs per part,,,\n,,,\n,,Predicted,\n,,defect,ok\n,defect,-,20\n,ok,1.5,\n,,,\n", id="title"),
        pytest.param("Costs, 2024\n,defect,ok\ndefect,0,20\nok,1.5,0\n", id="title_with_delimiter"),
        pytest.param(",,Predicted,\n,,defect,ok\nActual,defect,0,20\n,ok,1.5,0\n", id="axis_titles"),
        pytest.param("ok,defect\n0,1.5\n20,0\n", id="no_row_names"),
        pytest.param("ok,0,1.5\ndefect,20,0\n", id="no_column_names"),
        pytest.param("0,20\n1.5,0\n", id="no_names"),
        pytest.param(",20\n1.5,\n", id="no_names_and_empty_diagonal"),
        pytest.param("0.0e+00 2.0e+01\n1.5e+00 0.0e+00\n", id="numpy_savetxt"),
        pytest.param(",0,1\n0,0,20\n1,1.5,0\n", id="indices"),
        pytest.param("true,1,0\n1,0,1.5\n0,20,0\n", id="reordered_indices"),
        pytest.param("0,1\n0,20\n1.5,0\n", id="column_indices"),
        pytest.param("class,cost\ndefect,20\nok,1.5\n", id="cost_by_class"),
        pytest.param(",0\ndefect,20\nok,1.5\n", id="pandas_series"),
        pytest.param("class,cost\n0,20\n1,1.5\n", id="cost_by_index"),
        pytest.param("ok\t1.5\ndefect\t20\n", id="cost_by_class_without_header"),
    ],
)
def test_file_resolves_to_the_matrix(tmp_path, text):
    assert resolve_costs(str(write_file(tmp_path, text))) == MATRIX


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_may_have_a_byte_order_mark(tmp_path, encoding):
    assert resolve_costs(write_file(tmp_path, "\tdefect\tok\ndefect\t0\t20\nok\t1.5\t0\n", encoding)) == MATRIX


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("defect:-1", "the class 'defect' has the value '-1'; expected a number at least 0"),
        ("defect:inf", "expected a number"),
        ("defects:20", "Did you mean 'defect'"),
        ("defect:0,ok:0", "no error that costs more"),
        ([[20, 0], [0, 1]], "no error that costs more"),
        ("missing.csv", "an existing CSV file"),
        ("20", "such as defect:20"),
        ([20, 1], "expected a matrix"),
        ([[0, 20], [1]], "expected a matrix"),
        ([[0, -20], [1, 0]], "has the cost -20"),
        (np.ones((3, 3)), "has 3 rows. Expected one for each of the 2 classes"),
    ],
)
def test_invalid_value_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        resolve_costs(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no table"),
        (",defect,ok\n", "has no table"),
        (",defect,ok\ndefect,0,20\n", "no row for: ok"),
        (",0,1\n0,0,20\n", "no row for: ok"),
        (",ok\ndefect,20\nok,0\n", "no column for: defect"),
        (",defect,ok\ndefect,0,20\nok,1,0\nok,2,0\n", "'ok' twice"),
        (",defect,ok\ndefect,0,20\ngood,1,0\n", "Unknown class 'good'"),
        (",defect,ok\ndefect,0,\nok,1,0\n", "no cost for predicting 'ok' for the true class 'defect'"),
        ("class,cost\ndefect,n/a\nok,1\n", "no cost for: defect"),
        (",defect,ok\ndefect,0,$20\nok,1,0\n", r"the cost '\$20'"),
        (',defect,ok\ndefect,0,"1,000"\nok,1,0\n', "thousands separators"),
        (";defect;ok\ndefect;0;1.000\nok;1,5;0\n", "thousands separators"),
        ("\0\1\2", "not UTF-8"),
    ],
)
def test_invalid_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve_costs(write_file(tmp_path, text))


def test_digest_follows_the_content_of_the_file(tmp_path):
    first = ModelConfig(costs=write_file(tmp_path, "0,20\n1,0\n"))
    second = ModelConfig(costs=write_file(tmp_path, "0,30\n1,0\n"))
    assert compute_digest(first.costs) != compute_digest(second.costs)
    assert compute_digest(first.costs) == compute_digest(ModelConfig(costs=[[0, 20], [1, 0]]).costs)


def test_config_stores_the_text_of_the_flag():
    assert dataclasses.replace(ModelConfig(costs={"defect": 20})).to_json()["costs"] == "defect:20"
