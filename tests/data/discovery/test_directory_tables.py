import shutil

import pytest

from tests.data.samples import CLASS_NAMES, LABELS, assert_samples, write_file, write_images, write_other_images
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source

SITES = ("north", "south", "west")


def format_table(header, line, rows=range(12)):
    lines = (line.format(row=row, name=CLASS_NAMES[LABELS[row]], number=LABELS[row], parity=row % 2) for row in rows)
    return "\n".join([header, *lines]) + "\n"


def write_sites(root, pattern="{name}/{row}.png"):
    """Stores the samples in directories that are unrelated to their classes."""
    write_images(root, "{row}.png")
    for row in range(12):
        target = root / pattern.format(name=SITES[row // 4], row=row, shard=row // 6)
        target.parent.mkdir(parents=True, exist_ok=True)
        (root / f"{row}.png").rename(target)
    return root


@pytest.mark.parametrize("column", ["label", "dx", "kind"])
@pytest.mark.parametrize("pattern", ["{name}/{row}.png", "images/{name}/{row}.png", "test/{name}/{row}.png"])
@pytest.mark.parametrize("zipped", [False, True])
def test_table_and_directories_that_disagree_need_the_flag(tmp_path, column, pattern, zipped):
    path = write_sites(tmp_path / "data", pattern)
    write_file(path / "metadata.csv", format_table(f"image_id,{column},sex", "{row},{name},{parity}"))
    path = shutil.make_archive(path, "zip", path) if zipped else path
    with pytest.raises(InputError, match=rf"north, south, west, but .*metadata.csv disagrees in: {column}\."):
        open_source(path)
    assert_samples(path, label_column=column)
    assert open_source(path, label_column="directory").read("test").class_names == SITES


def test_table_in_a_sibling_directory_is_compared(tmp_path):
    write_file(write_sites(tmp_path) / "annotations/labels.csv", format_table("file,label", "{row}.png,{name}"))
    with pytest.raises(InputError, match="disagrees in: label"):
        open_source(tmp_path)
    assert_samples(tmp_path, label_column="label")


def test_table_labels_shard_directories(tmp_path):
    write_sites(tmp_path, "skin_images_part_{shard}/{row}.png")
    write_file(tmp_path / "metadata.csv", format_table("image_id,label", "{row},{name}"))
    assert_samples(tmp_path)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,label,leaked,marked", "{row}.png,{name},0,{parity}"),
        ("file,target", "{row}.png,{number}"),
        ("file,kind,blurry", "{row}.png,{name},{parity}"),
        ("file,site,patient_id", "{row}.png,{parity},{row}"),
    ],
)
def test_class_directories_are_used_unless_a_plausible_column_disagrees(tmp_path, header, line):
    write_file(write_images(tmp_path) / "metadata.csv", format_table(header, line))
    source = open_source(tmp_path)
    assert_samples(source)
    assert source.notes[0].startswith("The labels are read from directory or file names.")


def test_specified_column_keeps_the_splits_of_the_directories(tmp_path):
    write_other_images(write_sites(tmp_path, "petsTest/{name}/{row}.png"), "petsTrain/{name}/t{row}.png", SITES)
    training_rows = format_table("", "t{row}.png,{name}", range(6))
    write_file(tmp_path / "labels.csv", format_table("file,label", "{row}.png,{name}") + training_rows)
    assert_samples(tmp_path, label_column="label")
    assert len(open_source(tmp_path, label_column="label").read("train")) == 6


def test_table_splits_class_directories(tmp_path):
    write_other_images(write_images(tmp_path), "{name}/t{row}.png")
    training_rows = format_table("", "t{row}.png,train", range(6))
    write_file(tmp_path / "metadata.csv", format_table("file,split", "{row}.png,test") + training_rows)
    assert_samples(tmp_path)
    assert len(open_source(tmp_path).read("train")) == 6


def test_images_that_no_table_lists_are_counted(tmp_path):
    write_file(
        write_images(tmp_path, "{row}.png") / "labels.csv", format_table("file,label", "{row}.png,{name}", range(9))
    )
    assert open_source(tmp_path).notes == [f"3 image(s) in {tmp_path} are in no table, and are not read."]


def test_absolute_paths_below_the_table_become_relative(tmp_path):
    table = write_file(
        write_images(tmp_path) / "labels.csv", format_table("file,label", f"{tmp_path}/{{name}}/{{row}}.png,cat")
    )
    assert open_source(table).read("test").names[0] == "cat/0.png"
    with pytest.raises(InputError, match="disagrees in: label"):
        open_source(tmp_path)
