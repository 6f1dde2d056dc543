"""The plot cache."""

import numpy as np

from tests.evaluation.analysis.synthetic import build_model_with_errors, run_clean_check
from tfrobust.reporting.plots import catalog

LABELS = np.arange(100) % 4


def test_only_plots_whose_data_changed_are_redrawn(tmp_path, monkeypatch):
    rendered_names = []
    render_plots = catalog.render_plots
    models = {"a": build_model_with_errors(LABELS, [0], 4)}

    def record_and_render(analysis, names):
        rendered_names.append(names)
        return render_plots(analysis, names)

    monkeypatch.setattr(catalog, "render_plots", record_and_render)
    run_clean_check(models, LABELS, tmp_path)
    original_png = (tmp_path / "reliability.png").read_bytes()
    second_report = run_clean_check(models, LABELS, tmp_path, require="accuracy>=0.5")
    assert len(rendered_names) == 1
    assert "Reused the cached results of clean" in str(second_report)
    assert (tmp_path / "reliability.png").read_bytes() == original_png
    (tmp_path / "risk_coverage.png").unlink()
    run_clean_check(models, LABELS, tmp_path, checks="clean")
    assert rendered_names[1] == ["reliability", "risk_coverage"]
    assert (tmp_path / "reliability.png").read_bytes() != original_png
