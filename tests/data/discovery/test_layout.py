import shutil

import numpy as np
import pytest

from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples, write_file, write_images, write_other_images
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source

CLASS_PATTERN = "/{name}/{row}.png"
FLAT_PATTERN = "/{row}.png"

# The path pattern of the samples, and those of other images.
LAYOUTS = [
    ("test" + CLASS_PATTERN, ["train" + CLASS_PATTERN, "val" + CLASS_PATTERN]),
    ("test_set" + CLASS_PATTERN, ["training_set" + CLASS_PATTERN, "single_prediction" + FLAT_PATTERN]),
    ("seg_test/seg_test" + CLASS_PATTERN, ["seg_train/seg_train" + CLASS_PATTERN, "seg_pred/seg_pred" + FLAT_PATTERN]),
    ("Valid" + CLASS_PATTERN, ["Train" + CLASS_PATTERN]),
    ("archive/Pets v2/Testing" + CLASS_PATTERN, ["archive/Pets v2/Training" + CLASS_PATTERN]),
    ("petsTest" + CLASS_PATTERN, ["petsTrain" + CLASS_PATTERN]),
    ("testset" + CLASS_PATTERN, ["trainset" + CLASS_PATTERN]),
    ("val" + CLASS_PATTERN, ["train" + CLASS_PATTERN, "test" + FLAT_PATTERN]),
    ("val" + CLASS_PATTERN, ["train" + CLASS_PATTERN, "test/all" + FLAT_PATTERN]),
    ("val" + CLASS_PATTERN, ["train" + CLASS_PATTERN, "test/to sort" + FLAT_PATTERN]),
    ("val" + CLASS_PATTERN, ["train" + CLASS_PATTERN, "test/test" + FLAT_PATTERN]),
    (
        "test" + CLASS_PATTERN,
        ["train" + CLASS_PATTERN, "test_2" + CLASS_PATTERN, "copy/train" + CLASS_PATTERN, "copy/test" + CLASS_PATTERN],
    ),
    ("test" + CLASS_PATTERN, []),
    ("PetImages" + CLASS_PATTERN, []),
    ("PetImages" + CLASS_PATTERN, ["cover.png"]),
    ("data/test" + CLASS_PATTERN, ["data/train" + CLASS_PATTERN, "docs/figure.png"]),
    ("{name}/test" + FLAT_PATTERN, ["{name}/train" + FLAT_PATTERN]),
    ("{name}/images" + FLAT_PATTERN, []),
    ("{name}/day {row}" + FLAT_PATTERN, []),
    ("{name}.{row}.png", []),
    ("pets/{name}.{row}.png", []),
    ("images/{name}_{row}.png", []),
    ("{name} ({row}).png", []),
    ("test/{name}.{row}.png", ["train/{name}.{row}.png"]),
]


@pytest.mark.parametrize(("sample_pattern", "other_patterns"), LAYOUTS)
def test_layouts_in_directories_and_zip_files(sample_pattern, other_patterns, tmp_path):
    root = write_images(tmp_path / "d", sample_pattern)
    write_file(root / "README.txt", "Pets")
    for pattern in other_patterns:
        write_other_images(root, pattern)
    names = assert_samples(root).names
    assert sorted(names) == sorted(sample_pattern.format(name=CLASS_NAMES[LABELS[row]], row=row) for row in range(12))
    assert assert_samples(shutil.make_archive(tmp_path / "d", "zip", root)).names == names
    assert_samples(shutil.make_archive(tmp_path / "wrapped", "zip", tmp_path, "d"))


@pytest.mark.parametrize("names", [("car", "train", "tram"), ("beaker", "bullet_train", "test_tube"), ("0", "1", "2")])
@pytest.mark.parametrize(
    "pattern", ["{name}" + FLAT_PATTERN, "{name}/images" + FLAT_PATTERN, "{name}/day {row}" + FLAT_PATTERN]
)
def test_classes_may_be_named_like_splits(names, pattern, tmp_path):
    assert_samples(write_images(tmp_path, pattern, names=names), names=names)


def test_unlabeled_test_split_is_skipped_with_a_note(tmp_path):
    write_other_images(
        write_images(write_images(tmp_path, "val" + CLASS_PATTERN), "train" + CLASS_PATTERN), "test/all" + FLAT_PATTERN
    )
    source = open_source(tmp_path)
    assert source.read("train").class_names == CLASS_NAMES
    assert source.read("test").class_names == CLASS_NAMES
    assert source.notes == [f"test/all in {tmp_path} has no labels, so val is read."]
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(InputError, match=r"test/all in .* has no labels. Labeled splits: train"):
        open_source(tmp_path).read("test")


def test_directory_without_images_is_not_a_class(tmp_path):
    write_file(write_images(tmp_path, "PetImages" + CLASS_PATTERN) / "models/best.h5", "weights")
    write_file(tmp_path / "logs/history.csv", "epoch,loss\n1,0.5\n")
    assert_samples(tmp_path)


def test_prediction_table_is_not_read_as_labels(tmp_path):
    write_other_images(write_images(tmp_path, "data/test" + CLASS_PATTERN), "data/train" + CLASS_PATTERN)
    write_file(tmp_path / "predictions.csv", "file,label\ndata/test/dog/1.png,cat\n")
    assert_samples(tmp_path)


def test_single_class_directory(tmp_path):
    assert open_source(write_images(tmp_path, "cat" + FLAT_PATTERN)).read("test").class_names == ("cat",)


@pytest.mark.parametrize("pattern", ["IMG_{row}.png", "images" + FLAT_PATTERN, "{row}.png"])
def test_camera_prefixes_and_generic_directories_are_not_labels(pattern, tmp_path):
    write_other_images(write_images(tmp_path, pattern), pattern.replace("{row}", "DSC0{row}").replace("IMG_", ""))
    assert open_source(tmp_path).read("test").labels is None


def test_unlabeled_mode_reads_every_image(tmp_path):
    write_other_images(write_images(tmp_path, "test" + CLASS_PATTERN), "train" + CLASS_PATTERN)
    write_file(tmp_path / "loose.png", IMAGES[0])
    write_file(tmp_path / "labels.csv", "broken")
    dataset = open_source(tmp_path, labeled=False).read("unknown")
    assert len(dataset) == 19
    assert dataset.labels is None
    assert dataset.names[0] == "loose.png"


def test_arrays_take_precedence_over_preview_images(tmp_path):
    write_file(tmp_path / "preview.png", IMAGES[0])
    np.save(tmp_path / "X.npy", IMAGES)
    assert len(open_source(tmp_path, labeled=False).read("unknown")) == 12
    assert len(open_source(tmp_path).read("test")) == 12


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (
            ["train" + CLASS_PATTERN, "test_a" + CLASS_PATTERN, "test_b" + CLASS_PATTERN],
            "Several sources match the same split.*test_a.*test_b",
        ),
        (
            [f"{variant}/{split}{CLASS_PATTERN}" for variant in ("color", "gray") for split in ("train", "test")],
            "nested splits",
        ),
        (["train" + CLASS_PATTERN], "no test split, only: train"),
        (["{name}.{row}.png", "{name}.1{row}.png", "stray.png"], r"stray\.png has no class prefix"),
        ([], "contains no images"),
    ],
)
def test_ambiguous_layout_raises(patterns, message, tmp_path):
    for pattern in patterns:
        write_images(tmp_path, pattern)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path).read("test")


def test_nested_zip_files_and_member_directory(tmp_path):
    for split, root in (("test", write_images(tmp_path / "a")), ("train", write_other_images(tmp_path / "b"))):
        shutil.make_archive(tmp_path / "outer" / split, "zip", root)
    assert_samples(shutil.make_archive(tmp_path / "outer", "zip", tmp_path / "outer"))
    shutil.make_archive(tmp_path / "all", "zip", tmp_path, "a")
    assert_samples(tmp_path / "all.zip/a")
    with pytest.raises(InputError, match=r"has no entry b\. Its top-level entries are: a"):
        open_source(tmp_path / "all.zip/b")


def test_unrelated_table_does_not_make_a_class_a_split(tmp_path):
    write_file(tmp_path / "history.csv", "epoch,loss\n1,0.5\n")
    for row in range(4):
        write_file(tmp_path / ("invalid", "valid")[row % 2] / f"{row}.png", IMAGES[row])
    dataset = open_source(tmp_path).read("test")
    assert dataset.class_names == ("invalid", "valid")
    assert dataset.labels.tolist() == [0, 0, 1, 1]


def test_images_outside_class_directories_are_reported(tmp_path):
    write_images(write_images(tmp_path, "sorted/{name}/{row}.png"), "{row}.png")
    assert_samples(tmp_path)
    assert open_source(tmp_path).notes == [f"12 image(s) in {tmp_path} are in no class directory, and are not read."]
