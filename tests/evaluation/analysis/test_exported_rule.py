"""The check of an export whose decision rule replaces the argmax."""

import tfrobust
from tests.rare_class import build_threshold_model, make_rare_class_data


def test_export_is_judged_by_its_rule_if_its_argmax_never_predicts_a_class(tmp_path):
    dataset = make_rare_class_data(2000)
    options = {"input_range": (0, 1), "classes": "ok,defect", "trust_inputs": True, "quiet": True}
    tfrobust.export(build_threshold_model(1.0), dataset, tmp_path, max_miss_rate="defect:0.1", **options)
    report = tfrobust.check({"export": tmp_path}, dataset, checks=[], require="class:defect.miss_rate<=0.1", quiet=True)
    assert report.figures("export")["class:defect.recall"] == 0
    assert report.failures == []
    assert report.data["weaknesses"][0].startswith("Highest miss rate as exported")
