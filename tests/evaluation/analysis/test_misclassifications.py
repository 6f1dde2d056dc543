"""Confident misclassifications, suspect labels, and the sentence on the lowest recall."""

import numpy as np

from tests.evaluation.analysis.synthetic import build_lookup_model, build_model_with_errors, run_clean_check

LABELS = np.arange(400) % 4


def test_misclassifications_are_listed_by_descending_confidence():
    model = build_model_with_errors(LABELS, slice(30), 4, np.linspace(1, 9, 400))
    report = run_clean_check({"model": model}, LABELS, classes="cat,dog,fox,hen")
    misclassifications = report.models["model"]["mistakes"]
    examples = misclassifications["first"]
    assert misclassifications["count"] == 30
    assert [example["image"] for example in examples] == list(range(29, 17, -1))
    assert examples[0]["label"] == "dog"
    assert examples[0]["predicted"] == "fox"
    assert report.data["weaknesses"][0] == (
        "Lowest recall: class cat, 92.0% (92 of 100). Most frequent misclassification: dog."
    )


def test_suspect_labels_come_only_from_trusted_models():
    noisy_labels = LABELS.copy()
    noisy_labels[:8] = (noisy_labels[:8] + 1) % 4
    margins = np.random.default_rng(0).uniform(6, 12, 400)
    models = {
        "a": build_lookup_model(LABELS, 4, margins),
        "b": build_lookup_model(LABELS, 4, margins + 1),
        "constant": build_lookup_model(LABELS * 0, 4, 50),
    }
    frame = run_clean_check(models, noisy_labels).images()
    assert frame.image[frame.suspect_label].tolist() == list(range(8)) * 3
