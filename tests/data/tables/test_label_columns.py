import shutil

import numpy as np
import pandas as pd
import pytest

import tfrobust
from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples, encode_image, write_images
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source

ROWS = np.arange(12)
TEXT_LABELS = np.array(CLASS_NAMES)[LABELS]
ONE_HOT = {name: (index == LABELS).astype(int) for index, name in enumerate(CLASS_NAMES)}
SEX = {"male": ROWS % 2, "female": 1 - ROWS % 2}


@pytest.fixture(params=["files", "pixels", "parquet", "directory", "zip"])
def write_table(request, tmp_path):
    """A function that stores the samples with the given columns, and returns the source's path."""

    def write_source(columns):
        if request.param == "parquet":
            pd.DataFrame({"image": list(map(encode_image, IMAGES)), **columns}).to_parquet(tmp_path / "table.parquet")
            return tmp_path / "table.parquet"
        directory = write_images(tmp_path / "data", "{row}.png")
        images = pd.DataFrame(IMAGES.reshape(12, -1)).add_prefix("pixel")
        if request.param != "pixels":
            images = pd.DataFrame({"filename": [f"{row}.png" for row in ROWS]})
        images.assign(**columns).to_csv(directory / "table.csv", index=False)
        if request.param == "zip":
            return shutil.make_archive(directory, "zip", directory)
        return directory if request.param == "directory" else directory / "table.csv"

    return write_source


@pytest.mark.parametrize(
    ("columns", "label_column", "listed"),
    [
        ({"diagnosis": TEXT_LABELS, **SEX}, "diagnosis", r"diagnosis, the one-hot block \(male, female\)"),
        ({"camera": ROWS // 4, **ONE_HOT}, "cat,dog,sea lion", r"camera, the one-hot block \(cat, dog, sea lion\)"),
        ({"label": ROWS % 2, "class": TEXT_LABELS}, "Class", "label, class"),
        ({"category": ROWS % 2, "species": TEXT_LABELS}, "species", "category, species"),
        ({"label": np.roll(TEXT_LABELS, 1), "label_v2": TEXT_LABELS}, "label_v2", "label, label_v2"),
        ({"label": np.roll(TEXT_LABELS, 1), **ONE_HOT}, "cat, dog, sea lion", "label, the one-hot block"),
        ({"size": TEXT_LABELS, "rig": ROWS % 2}, "size", "size, rig"),
        ({"site": TEXT_LABELS}, "site", "only site"),
    ],
)
def test_ambiguous_columns_are_listed_and_the_flag_selects_one(write_table, columns, label_column, listed):
    path = write_table(columns)
    with pytest.raises(InputError, match=f"{listed}.*label_column"):
        open_source(path).read("test")
    assert_samples(path, label_column=label_column)


@pytest.mark.parametrize(
    ("columns", "noted"),
    [
        ({"x": ROWS * 7, "y": ROWS * 5, "species": TEXT_LABELS}, "column species"),
        (
            {"label": TEXT_LABELS, "diagnosis": ROWS % 4, "predicted_label": np.roll(TEXT_LABELS, 1), **SEX},
            "column label",
        ),
        ({"class": TEXT_LABELS, "label": LABELS}, "column label"),
        ({"kind": TEXT_LABELS, **ONE_HOT}, "column kind"),
        ({"weight": ROWS + 0.5} | {name: values == 1 for name, values in ONE_HOT.items()}, "the one-hot block"),
    ],
)
def test_only_plausible_column_is_used_and_noted(write_table, columns, noted):
    source = open_source(write_table(columns))
    assert_samples(source)
    assert source.notes[0].startswith(f"The labels are read from {noted}")


def test_label_column_is_not_part_of_a_one_hot_pair(write_table):
    assert tfrobust.load_data(write_table({"label": ROWS % 2, "ok": 1 - ROWS % 2}))[1].tolist() == [0, 1] * 6


def test_missing_label_column_lists_the_columns(write_table):
    with pytest.raises(InputError, match=r"matches no column.* has: label, site"):
        tfrobust.load_data(write_table({"label": LABELS, "site": LABELS}), label_column="diagnosis")


def test_label_column_needs_a_table(tmp_path):
    for source in ((IMAGES, LABELS), write_images(tmp_path)):
        with pytest.raises(InputError, match="needs a CSV or Parquet table"):
            open_source(source, label_column="diagnosis")
    assert_samples(tmp_path, label_column="diagnosis", is_table_optional=True)
    with pytest.raises(InputError, match="needs a directory of class directories"):
        open_source((IMAGES, LABELS), label_column="directory")


@pytest.mark.parametrize(
    ("columns", "label_column"),
    [
        ({"label": LABELS, "train": (ROWS < 8) * 1, "test": (ROWS >= 8) * 1}, None),
        ({"kind": LABELS, "Train": ROWS < 8, "Test": ROWS >= 8}, None),
        ({**ONE_HOT, "train": (ROWS < 8) * 1, "test": (ROWS >= 8) * 1}, None),
        ({"label": LABELS, "test": ["\uff10"] * 8 + ["\uff11"] * 4}, None),
        ({"label": LABELS, "test": (ROWS >= 8) * 1}, None),
        ({"kind": LABELS, "is_train": (ROWS < 8) * 1, "is_test": (ROWS >= 8) * 1}, "kind"),
    ],
)
def test_boolean_columns_are_the_splits(write_table, columns, label_column):
    path = write_table(columns)
    for split, rows in (("train", slice(8)), ("test", slice(8, None))):
        images, labels = tfrobust.load_data(path, split, label_column=label_column)
        np.testing.assert_allclose(images, IMAGES[rows] / 255, atol=1e-6)
        assert labels.tolist() == LABELS[rows].tolist()


def test_invalid_cell_in_a_split_column_is_named(write_table):
    path = write_table({"label": LABELS, "train": ["n/a", *"1" * 7, *"0" * 4], "test": (ROWS >= 8) * 1})
    with pytest.raises(InputError, match="'n/a' where the split column train needs 0 or 1"):
        open_source(path)


def test_rows_in_no_split_are_counted(write_table):
    source = open_source(write_table({"label": LABELS, "train": ROWS < 6, "test": ROWS >= 8}))
    assert len(source.read("test")) == 4
    assert source.notes[0].startswith("2 rows")


def test_one_hot_class_named_train_is_not_a_split(write_table):
    names = ("car", "train", "tram")
    path = write_table({"label": np.array(names)[LABELS], **dict(zip(names, ONE_HOT.values(), strict=True))})
    assert_samples(path, names=names)


def test_placeholders_are_labels_if_the_classes_name_them(write_table):
    names = ("N/A", "nan", "null")
    path = write_table({"label": np.array(names)[LABELS]} | {"site": ROWS % 2})
    assert_samples(path, names=names, class_names=names)
    with pytest.raises(InputError, match="If 'null' is a class"):
        open_source(path, class_names=names[:2]).read("test")
