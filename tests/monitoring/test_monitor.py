import json
import re
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfrobust
from tests.monitoring.samples import CLASS_NAMES, FORMAT1_FIXTURES, NEW_IMAGES, NEW_LABELS, write_images
from tfrobust.commands.monitor import monitor


def read_outputs(out):
    return json.loads((out / "monitor.json").read_text(), parse_constant=pytest.fail), pd.read_csv(out / "images.csv")


def test_in_distribution_images_get_the_exported_decisions_and_no_alarm(export_directory, cli, tmp_path):
    np.save(tmp_path / "new.npy", NEW_IMAGES)
    status, output, _ = cli("monitor", export_directory, f"--dataset={tmp_path}/new.npy", f"--out={tmp_path}/out")
    summary, table = read_outputs(tmp_path / "out")
    expected = tf.saved_model.load(str(export_directory)).signatures["serving_default"](
        tf.constant(NEW_IMAGES / np.float32(255))
    )
    assert status == 0
    assert "No drift" in output
    assert summary["shifted"] is False
    assert summary["promise"] is None
    assert table["accept"].tolist() == expected["accept"].numpy().tolist()
    assert table["predicted"].tolist() == [CLASS_NAMES[label] for label in expected["label"]]
    assert table["confidence"].to_numpy() == pytest.approx(expected["confidence"].numpy(), abs=1e-5)
    assert summary["accepted_share"] == pytest.approx(expected["accept"].numpy().mean())
    assert summary["strangest"][0]["image"] == np.argmax(expected["distance"])
    assert (tmp_path / "out/monitor.html").read_text().count("data:image/png") == 24


def test_ood_images_exit_with_status_3_and_the_drift_is_described(export_directory, cli, tmp_path):
    status, output, _ = cli(
        "monitor", export_directory, "--dataset=sample:fashion", f"--out={tmp_path}", "--nothumbnails"
    )
    page = (tmp_path / "monitor.html").read_text()
    assert status == 3
    assert read_outputs(tmp_path)[0]["shifted"] is True
    assert "out-of-distribution distance is higher" in output
    assert "out-of-distribution distance is higher" in page
    assert "base64" not in page
    assert "accuracy" not in output


def test_fallen_acceptance_rate_is_stated_once(export_directory, tmp_path):
    for index in range(20):
        (tmp_path / f"{index}.jpg").touch()
    report = monitor(export_directory, tmp_path, quiet=True)
    assert report.tests["acceptance"].shifted
    assert "acceptance rate has fallen" in str(report)
    assert str(report).count(f"{report.accepted_share_before:.1%}") == 1


def test_page_and_verdict_lead_with_the_lowest_recall(export_directory, tmp_path):
    report = monitor(export_directory, (NEW_IMAGES, NEW_LABELS), tmp_path, quiet=True)
    recalls = report.images().query("accept").groupby("label")["correct"].mean().sort_values()
    page = (tmp_path / "monitor.html").read_text()
    stored = read_outputs(tmp_path)[0]["classes"]
    assert {row["name"]: row["correct_count"] / row["accepted_count"] for row in stored} == recalls.to_dict()
    assert f"Lowest recall among accepted inputs: class {recalls.index[0]}, {recalls.iloc[0]:.1%}" in str(report)
    assert recalls[re.findall('<tr><th class="text">([a-z]+)</th>', page)].tolist() == recalls.tolist()


def test_class_distribution_drift_names_the_class(export_directory):
    report = monitor(export_directory, NEW_IMAGES[NEW_LABELS == 1], quiet=True)
    assert report.tests["classes"].shifted
    assert "changed: one from" in str(report)


def test_duplicates_count_once_in_distribution_tests(export_directory):
    unique_report = monitor(export_directory, NEW_IMAGES[:30], quiet=True)
    repeated_report = monitor(
        export_directory, np.concatenate([NEW_IMAGES[:30], NEW_IMAGES[:3].repeat(300, axis=0)]), quiet=True
    )
    for name in ("confidence", "distance", "classes"):
        assert repeated_report.tests[name] == unique_report.tests[name]
    assert len(repeated_report.images()) == 930
    assert "900 of the images are duplicates" in str(repeated_report)
    assert "few images" in str(unique_report)


def test_unreadable_file_is_an_abstention(export_directory, tmp_path):
    directory = write_images(tmp_path / "uploads", NEW_IMAGES[:60], ["2031-01-05", "<b>camera"] * 30)
    (directory / "000 empty.jpg").touch()
    (directory / "=cut.png").write_bytes((directory / "2031-01-05/000.png").read_bytes()[:90])
    report = monitor(export_directory, directory, directory / "monitoring", quiet=True)
    table = read_outputs(directory / "monitoring")[1].set_index("image")
    assert len(table) == 62
    assert not report.alarm
    assert report.promise is None
    for name in ("000 empty.jpg", "'=cut.png"):
        assert not table["accept"][name]
        assert table["reason"][name] == "unreadable_file"
        assert table["problem"][name]
    assert "<b>camera" not in (directory / "monitoring/monitor.html").read_text()
    for index in range(40):
        (directory / f"{index}.jpg").touch()
    second_report = monitor(export_directory, directory, directory / "monitoring", quiet=True)
    assert second_report.count == 102
    assert second_report.shifted
    assert "42 of 102 inputs could not be read" in str(second_report)


def test_labels_test_the_guarantee(export_directory, cli, tmp_path):
    report = monitor(export_directory, (NEW_IMAGES, NEW_LABELS), quiet=True)
    accepted = report.images().query("accept")
    assert report.promise.status == "holds"
    assert accepted["label"].tolist() == [CLASS_NAMES[label] for label in NEW_LABELS[accepted.index]]
    assert report.promise.wrong == (accepted["label"] != accepted["predicted"]).sum()
    np.savez(tmp_path / "relabeled.npz", x=NEW_IMAGES, y=np.where(NEW_LABELS < 4, 9, NEW_LABELS))
    status, output, _ = cli("monitor", export_directory, f"--dataset={tmp_path}/relabeled.npz")
    assert status == 3
    assert "is broken" in output.splitlines()[0]
    assert "No drift" in output
    assert cli("monitor", export_directory, f"--dataset={tmp_path}/relabeled.npz", "--nolabels")[0] == 0


def test_class_directories_match_by_name_among_other_directories(export_directory, tmp_path):
    subdirectories = [
        CLASS_NAMES[label].upper() if label > 1 else ("unsorted", ".")[label] for label in NEW_LABELS[:80]
    ]
    table = monitor(export_directory, write_images(tmp_path, NEW_IMAGES[:80], subdirectories), quiet=True).images()
    labels = {int(row.image[-7:-4]): row.label for row in table.fillna("").itertuples()}
    assert labels == {index: CLASS_NAMES[label] if label > 1 else "" for index, label in enumerate(NEW_LABELS[:80])}


def test_numbered_directories_are_labels_only_if_they_match_the_classes(export_directory, tmp_path):
    months = monitor(
        export_directory, write_images(tmp_path / "months", NEW_IMAGES[:80], ["01", "02"] * 40), quiet=True
    )
    assert months.promise is None
    assert not months.alarm
    assert "not used as labels" in str(months)
    classes = monitor(
        export_directory, write_images(tmp_path / "classes", NEW_IMAGES[:80], map(str, NEW_LABELS[:80])), quiet=True
    ).images()
    assert classes["label"].tolist() == [CLASS_NAMES[int(name[0])] for name in classes["image"]]


def test_16_bit_files_are_read_with_the_exported_pixel_range(export_directory, tmp_path):
    expected = monitor(export_directory, NEW_IMAGES[:20], quiet=True).images()["confidence"]
    record = shutil.copytree(export_directory, tmp_path / "export") / "assets.extra/tfrobust.json"
    for gain in (16, 160):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"data_range": [0, 255 * gain]}))
        directory = write_images(tmp_path / str(gain), NEW_IMAGES[:20].astype(np.uint16) * gain, "." * 20)
        confidences = monitor(tmp_path / "export", directory, quiet=True).images()["confidence"]
        assert confidences.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_export_of_format_1_gets_decisions_and_an_inconclusive_verdict(cli, tmp_path):
    np.save(tmp_path / "new.npy", tfrobust.load_data("sample:mnist")[0][1000:1032])
    status, output, _ = cli(
        "monitor", FORMAT1_FIXTURES / "export", f"--dataset={tmp_path}/new.npy", f"--out={tmp_path}"
    )
    summary, table = read_outputs(tmp_path)
    assert status == 0
    assert "needs a new export" in output
    assert summary["shifted"] is None
    with np.load(FORMAT1_FIXTURES / "expected.npz") as expected:
        assert table["accept"].tolist() == expected["export_accept"].tolist()
        assert table["predicted"].tolist() == expected["export_label"].tolist()


def test_memory_grows_by_under_200_bytes_per_image(export_directory, tmp_path):
    def measure_peak_bytes(count):
        images = np.resize(NEW_IMAGES, (count, 28, 28, 1))
        tracemalloc.start()
        monitor(export_directory, images, tmp_path, quiet=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert (measure_peak_bytes(6000) - measure_peak_bytes(2000)) / 4000 < 200


def test_model_that_is_not_an_export_is_an_error(cli, tmp_path):
    status, _, errors = cli("monitor", FORMAT1_FIXTURES / "training", "--dataset=sample:mnist", f"--out={tmp_path}/out")
    assert status == 1
    assert "tfrobust export" in errors
    assert not (tmp_path / "out").exists()
