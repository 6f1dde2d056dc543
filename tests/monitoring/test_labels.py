import json
import shutil

import numpy as np
import pytest

from tests.monitoring.samples import CLASS_NAMES, NEW_IMAGES, NEW_LABELS, write_images
from tfrobust.commands.monitor import monitor
from tfrobust.core.errors import InputError

IMAGES = NEW_IMAGES[:60]
INCORRECT_LABELS = (NEW_LABELS[:60] + 1) % 10
INCORRECT_NAMES = [CLASS_NAMES[label] for label in INCORRECT_LABELS]


@pytest.fixture(scope="module")
def unnamed_export(export_directory, tmp_path_factory):
    """The export without class names."""
    directory = shutil.copytree(export_directory, tmp_path_factory.mktemp("unnamed") / "export")
    record = directory / "assets.extra/tfrobust.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"class_names": []}))
    return directory


def get_labels(report):
    """Returns the labels in the order in which `write_images` numbered the files."""
    table = report.images().fillna("")
    return table.sort_values("image", key=lambda names: names.str[-7:])["label"].tolist()


def write_manifest(directory, **columns):
    rows = zip((f"{index:03}.png" for index in range(60)), *columns.values(), strict=True)
    lines = [",".join(["filename", *columns]), *(",".join(map(str, row)) for row in rows)]
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory / "manifest.csv"


@pytest.mark.parametrize(
    "labels",
    [
        *(np.r_[invalid, INCORRECT_LABELS[1:]] for invalid in (10, -1, np.nan, 2.5, 10**9)),
        *([invalid, *INCORRECT_NAMES[1:]] for invalid in ("sevn", "", None)),
        np.r_[np.zeros((1, 10)), np.eye(10)[INCORRECT_LABELS[1:]]],
    ],
)
def test_one_invalid_label_is_counted_and_the_others_are_used(export_directory, labels):
    report = monitor(export_directory, (IMAGES, labels), quiet=True)
    assert report.images().fillna("")["label"].tolist() == ["", *INCORRECT_NAMES[1:]]
    assert report.promise.status == "broken"
    assert "1 of 60 images have no label" in str(report)


def test_one_based_labels_are_not_used(export_directory):
    assert monitor(export_directory, (IMAGES, NEW_LABELS[:60] + 1), quiet=True).promise is None


@pytest.mark.parametrize("pattern", ["2031-01-0{day}/{name}", "{name}/2031-01-0{day}", "{day}/test/{name}/raw"])
def test_class_directories_give_labels_at_any_depth(export_directory, pattern, tmp_path):
    directories = [pattern.format(day=index % 2 + 1, name=name) for index, name in enumerate(INCORRECT_NAMES)]
    report = monitor(export_directory, write_images(tmp_path, IMAGES, directories), quiet=True)
    assert get_labels(report) == INCORRECT_NAMES
    assert report.promise.status == "broken"


def test_numbered_class_directories_below_dates_give_labels(unnamed_export, tmp_path):
    directories = ["1/unsorted", *(f"{index % 2 + 1}/{label}" for index, label in enumerate(INCORRECT_LABELS[1:]))]
    report = monitor(unnamed_export, write_images(tmp_path, IMAGES, directories), quiet=True)
    assert get_labels(report) == ["", *map(str, INCORRECT_LABELS[1:])]


def test_file_name_prefixes_give_labels(export_directory, tmp_path):
    for path, name in zip(sorted(write_images(tmp_path, IMAGES, "." * 60).iterdir()), INCORRECT_NAMES, strict=True):
        path.rename(tmp_path / f"{name}.{path.name}")
    assert get_labels(monitor(export_directory, tmp_path, quiet=True)) == INCORRECT_NAMES


@pytest.mark.parametrize("columns", [{"camera": [0, 1] * 30}, {"rig": [0, 1] * 30}, {"predicted": INCORRECT_NAMES}])
@pytest.mark.parametrize("is_named", [False, True])
def test_other_columns_are_not_labels(export_directory, columns, is_named, tmp_path):
    manifest = write_manifest(write_images(tmp_path, IMAGES, "." * 60), **columns)
    report = monitor(export_directory, manifest if is_named else tmp_path, quiet=True)
    assert report.promise is None
    assert f"If one of {next(iter(columns))} holds them" in str(report)


@pytest.mark.parametrize(
    ("name", "values", "label_column"),
    [
        ("label", ["?", *INCORRECT_LABELS[1:]], None),
        ("digit", ["", *INCORRECT_NAMES[1:]], None),
        ("digit", ["tbd", *INCORRECT_LABELS[1:]], "digit"),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_label_column_is_found_by_name_values_or_flag(export_directory, name, values, label_column, is_named, tmp_path):
    manifest = write_manifest(write_images(tmp_path, IMAGES, "." * 60), camera=[0, 1] * 30, **{name: values})
    report = monitor(export_directory, manifest if is_named else tmp_path, label_column=label_column, quiet=True)
    assert get_labels(report) == ["", *INCORRECT_NAMES[1:]]
    assert f"The labels are read from column {name}" in str(report)


def test_table_and_directories_that_disagree_need_the_flag(export_directory, tmp_path):
    write_manifest(write_images(tmp_path, IMAGES, INCORRECT_NAMES), label=NEW_LABELS[:60])
    with pytest.raises(InputError, match="different labels to 60 image"):
        monitor(export_directory, tmp_path, quiet=True)
    for label_column, expected in (
        ("label", [CLASS_NAMES[label] for label in NEW_LABELS[:60]]),
        ("directory", INCORRECT_NAMES),
    ):
        assert get_labels(monitor(export_directory, tmp_path, label_column=label_column, quiet=True)) == expected
    with pytest.raises(InputError, match="matches no column"):
        monitor(export_directory, tmp_path, label_column="digit", quiet=True)


def test_export_without_hashes_cannot_exclude_training_images(export_directory):
    assert "cannot exclude the model's training images" in str(
        monitor(export_directory, (IMAGES, NEW_LABELS[:60]), quiet=True)
    )


def test_training_images_are_not_mentioned_where_they_affect_no_result(export_directory):
    assert "training" not in str(monitor(export_directory, (IMAGES, NEW_LABELS[:60]), labels=False, quiet=True))


def test_training_split_excludes_its_images_from_the_error_rate(export_directory, tmp_path):
    names = [CLASS_NAMES[label] for label in NEW_LABELS[:60]]
    write_images(tmp_path / "train", IMAGES[:25], names[:25])
    write_images(tmp_path / "test", IMAGES, names)
    (tmp_path / "test" / names[0] / "empty.png").touch()
    report = monitor(export_directory, tmp_path, quiet=True)
    is_new = report.images()["image"].str[-7:].between("025.png", "059.png")
    assert report.count == 61
    assert report.promise.accepted == report.images()["accept"][is_new].sum()
    assert "trained on 25 of the images" in str(report)
    assert "cannot exclude" not in str(report)


def test_files_hold_no_absolute_path(export_directory, tmp_path):
    directory = write_images(tmp_path / "uploads", IMAGES, "." * 60)
    write_manifest(directory, label=NEW_LABELS[:60])
    (directory / "broken.png").symlink_to(tmp_path / "missing.png")
    monitor(export_directory, directory, tmp_path / "out", quiet=True)
    for name in ("monitor.json", "monitor.html", "images.csv"):
        assert str(tmp_path.parent) not in (tmp_path / "out" / name).read_text()
    assert json.loads((tmp_path / "out/monitor.json").read_text())["dataset"] == ".../uploads"
