"""`summary.md`."""

import numpy as np

from tests.evaluation.analysis.synthetic import build_model_with_errors, run_clean_check

LABELS = np.arange(100) % 4


def test_names_are_escaped_in_the_page_and_the_summary(tmp_path):
    name = "<script>|*a*_[b](c) @all"
    models = {name: build_model_with_errors(LABELS, [0], 4), "run_2": build_model_with_errors(LABELS, slice(20), 4)}
    run_clean_check(models, LABELS, tmp_path, classes=[name, "b", "c", "d"], require="accuracy>=0.9")
    assert "<script" not in (tmp_path / "report.html").read_text()
    summary = (tmp_path / "summary.md").read_text()
    assert summary.startswith("## Ship \\<script\\>\\|\\*a\\*\\_\\[b\\](c) @\u2060all.")
    assert "| **FAIL** | run_2 | `accuracy>=0.9` | 0.8 |" in summary
