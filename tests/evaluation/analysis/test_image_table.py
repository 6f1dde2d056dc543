"""`images.csv` and `report.images()`."""

import csv
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import special

import tfrobust
from tests import kit
from tests.evaluation.analysis.synthetic import (
    build_model_with_errors,
    make_model_result,
    make_one_hot_images,
    run_clean_check,
)
from tests.numpy_model import build_digit_model
from tfrobust.evaluation.analysis.image_index import ImageIndex
from tfrobust.evaluation.analysis.image_table import ImageTable

COLUMNS = ["model", "image", "label", "predicted", "confidence", "correct", "suspect_label"]


def test_table_has_a_row_per_model_and_image(tmp_path):
    x, y = kit.load_digits(count=100)
    models = {"a": build_digit_model(), "b": build_digit_model(1)}
    x = np.concatenate([x, x[:5]])
    y = np.concatenate([y, y[:5]])
    report = tfrobust.check(models, (x, y), tmp_path, checks="radius", radius_images=16, quiet=True)
    frame = report.images()
    assert list(frame.columns[:7]) == COLUMNS
    assert len(frame) == 210
    for name, model in models.items():
        rows = frame[frame.model == name]
        probabilities = special.softmax(model.compute_class_scores(x), 1)
        assert rows.image.tolist() == list(range(105))
        assert rows.label.tolist() == y.tolist()
        assert rows.predicted.tolist() == probabilities.argmax(1).tolist()
        assert rows.correct.tolist() == (probabilities.argmax(1) == y).tolist()
        assert rows.confidence.to_numpy() == pytest.approx(probabilities.max(1), abs=1e-5)
        assert rows.radius_l2[:100].count() == 16
        assert rows.radius_l2[:100].median() == pytest.approx(report.figures(name)["radius_l2"])
    pd.testing.assert_frame_equal(tfrobust.Report.load(tmp_path).images(), frame)


def test_names_are_escaped_and_round_trip(tmp_path):
    names = ["007", "=x", "NA", 'a,"b"\r猫']
    labels = np.arange(40) % 4
    for row, image in enumerate(make_one_hot_images(40)):
        (directory := tmp_path / "data" / names[labels[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[..., 0] * 255)).save(directory / f"{row}.png")
    model = build_model_with_errors(labels, [1], 4, class_names=tuple(names))
    report = tfrobust.check({"-1": model}, tmp_path / "data", tmp_path / "out", checks=[], quiet=True)
    with (tmp_path / "out/images.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["label"] for row in rows} == {"'007", "'=x", *names[2:]}
    assert rows[0]["model"] == "'-1"
    assert not any(cell.startswith(("=", "-")) for row in rows for cell in row.values())
    tfrobust.Report.load(tmp_path / "out").write(tmp_path / "rewritten")
    frame = tfrobust.Report.load(tmp_path / "rewritten").images()
    pd.testing.assert_frame_equal(frame, report.images())
    assert frame[~frame.correct][COLUMNS[:4]].to_numpy().tolist() == [["-1", "=x/1.png", "=x", "NA"]]


def test_duplicates_with_different_labels_are_flagged():
    labels = np.arange(40) % 4
    rows = [*range(40), 3, 5]
    report = run_clean_check(
        build_model_with_errors(labels, [], 4), np.append(labels, [0, 1]), images=make_one_hot_images(40)[rows]
    )
    frame = report.images()
    assert frame.image[frame.suspect_label].tolist() == [3, 40]
    assert frame.image[~frame.correct].tolist() == [40]


def build_table(model_count, image_count, measured_ids):
    rows = np.arange(image_count)
    index = ImageIndex([f"cat/{row}.png" for row in rows], rows % 2, ("cat", "dog"), rows, rows, rows.astype(np.uint64))
    results = [
        make_model_result(str(name), measured_ids, mean_confidence=np.full(len(measured_ids), 0.9))
        for name in range(model_count)
    ]
    for result in results:
        result.results["clean"].table["predicted"] = np.zeros(len(measured_ids), int)
    return ImageTable(index, results, np.zeros(image_count, bool))


def test_excluded_image_has_a_row_with_missing_values():
    frame = build_table(1, 4, [0, 2, 3]).to_frame()
    assert frame[["predicted", "confidence", "correct"]].isna().all(axis=1).tolist() == [False, True, False, False]


def test_memory_does_not_grow_with_the_number_of_models(tmp_path):
    peaks = []
    for table in (build_table(2, 1000, range(1000)), build_table(20, 1000, range(1000))):
        tracemalloc.start()
        table.write_csv(tmp_path / "images.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
