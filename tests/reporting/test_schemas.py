"""Stored reports round-trip through their typed records."""

import dataclasses
import json

import numpy as np

import tfrobust
from tests import kit
from tests.evaluation.analysis.synthetic import build_model_with_errors, run_clean_check
from tfrobust.evaluation.analysis.comparison import SharedValues
from tfrobust.reporting.monitor_schema import deserialize_monitor_result, serialize_monitor_result
from tfrobust.reporting.report_schema import deserialize_analysis, serialize_analysis

FIXTURES = kit.ROOT / "tests/fixtures"
LABELS = np.arange(100) % 4


def read_fixture(path):
    return json.loads((FIXTURES / path).read_text())


def test_report_of_format_2_round_trips():
    expected = read_fixture("format2/report/report.json") | {"nakajima_comparison": [], "next_command_notes": []}
    assert tfrobust.Report.load(FIXTURES / "format2/report").data == expected


def test_report_of_format_1_keeps_its_model_entries_when_rewritten(tmp_path):
    tfrobust.Report.load(FIXTURES / "format1/report").write(tmp_path)
    models = tfrobust.Report.load(tmp_path).models
    for name, entry in read_fixture("format1/report/report.json")["models"].items():
        assert {key: models[name][key] for key in entry} == entry


def test_monitor_result_of_format_2_round_trips():
    content = read_fixture("format2/monitoring/monitor.json")
    result = deserialize_monitor_result(content)
    assert result.guarantee.accepted == content["promise"]["accepted"]
    promise = content["promise"] | {"error_status": None, "miss_rates": []}
    assert serialize_monitor_result(result) == content | {"promise": promise, "classes": []}


def test_shared_values_are_stored_under_the_documented_keys():
    analysis = run_clean_check({"a": build_model_with_errors(LABELS, [0], 4)}, LABELS).analysis
    ranking = dataclasses.replace(analysis.ranking, shared_values=SharedValues(80, {"a": 0.5}))
    content = serialize_analysis(dataclasses.replace(analysis, ranking=ranking))
    assert content["shared_images"] == {"images": 80, "values": {"a": 0.5}}
    assert deserialize_analysis(content, None).ranking == ranking
