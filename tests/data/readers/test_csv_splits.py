import shutil

import numpy as np
import pandas as pd
import pytest

from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples, write_file, write_images, write_other_images
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source


def format_table(header, line, rows=range(12)):
    one_hot_rows = [",".join("1" if label == index else "0" for index in range(3)) for label in LABELS]
    lines = [
        line.format(row=row, name=CLASS_NAMES[LABELS[row]], number=LABELS[row], hot=one_hot_rows[row]) for row in rows
    ]
    return "\n".join([header, *lines] if header else lines) + "\n"


def format_pixel_table(header="label,{pixels}", line="{number},{pixels}"):
    lines = [
        line.format(
            row=row, number=LABELS[row], name=CLASS_NAMES[LABELS[row]], pixels=",".join(map(str, IMAGES[row].ravel()))
        )
        for row in range(12)
    ]
    header = header.format(pixels=",".join(f"pixel{index}" for index in range(IMAGES[0].size)))
    return "\n".join([header, *lines] if header else lines) + "\n"


TABLES = [
    (format_table("filename,label", "{row}.png,{name}"), CLASS_NAMES),
    (format_table("id,breed", "{row},{name}"), CLASS_NAMES),
    (format_table("Image ID,Class", "00{row},{number}.0"), ()),
    (format_table("id,label", "{row}.0,{number}.000e+00"), ()),
    (format_table("", "images/{row}.png,{name}"), CLASS_NAMES),
    (format_table(",label,path,width", r"{row},{number},C:\Users\me\images\{row}.PNG,6"), ()),
    (format_table("filename, cat, dog, sea lion", "{row}.png, {hot}"), CLASS_NAMES),
    (format_table("file,class_id,class_name,photographer", "{row}.png,{number},{name},me"), CLASS_NAMES),
    (format_table("filename,width,height,class,xmin", "{row}.png,6,6,{name},{row}"), CLASS_NAMES),
    (format_pixel_table(), ()),
    (format_pixel_table("id,{pixels},kind", "{row},{pixels},{name}"), CLASS_NAMES),
    (format_pixel_table(""), ()),
    (format_pixel_table("", "{pixels},{number}"), ()),
]
FILE_VARIANTS = {
    "plain": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n \n", 3) + ",\n",
    "title": lambda text: "Our pets, 2024\n\n" + text if text[0].isalpha() and "images/" not in text else text,
    "padded title": lambda text: "Pets,,\n,,\n" + text,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "capitals": str.upper,
    "trailing separator": lambda text: text.replace("\n", ",\n"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("tables"), "images/{row}.png")


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_table_encodings_delimiters_and_titles(variant, root):
    for text, names in TABLES:
        path = write_file(root / "labels.csv", FILE_VARIANTS[variant](text))
        assert_samples(path, names=[name.upper() for name in names] if variant == "capitals" else names)


def test_table_is_discovered_in_directory_and_zip_file(root, tmp_path):
    for text, names in TABLES:
        write_file(root / "labels.csv", text)
        assert_samples(root, names=names)
    assert_samples(shutil.make_archive(tmp_path / "d", "zip", root), names=())


def test_names_are_paths_and_integer_labels_are_class_indices(root):
    dataset = open_source(write_file(root / "labels.csv", "file,label\n0.png,10\n1.png,2\n")).read("test")
    assert dataset.names == ["images/0.png", "images/1.png"]
    assert dataset.labels.tolist() == [10, 2]
    assert not dataset.has_directory_labels


@pytest.mark.parametrize("line", ["images/{row}.png {number}", "images/{row}.png ,{number}"])
def test_list_file_with_a_space_before_the_label(line, root):
    assert_samples(write_file(root / "list.txt", format_table("", line)), names=())


def test_labels_are_case_insensitive(root):
    assert_samples(write_file(root / "labels.csv", TABLES[0][0].replace("0.png,cat", "0.png,Cat ")))


FILE_TABLE = format_table("file,label", "{row}.png,{name}")
OTHER_FILE_TABLE = format_table("file,label", "{row}.png,{name}", range(6))
TABLE_WITH_SPLITS = format_table("file,label,split", "{row}.png,{name},Test") + format_table(
    "", "{row}.png,{name},train", range(6)
)


@pytest.mark.parametrize(
    ("test", "train", "tables"),
    [
        ("test", "train", {"test/_classes.csv": TABLES[6][0], "train/_classes.csv": OTHER_FILE_TABLE}),
        (
            "test",
            "train",
            {
                "Testing_set.csv": FILE_TABLE,
                "Training_set.csv": OTHER_FILE_TABLE,
                "sample_submission.csv": OTHER_FILE_TABLE,
            },
        ),
        (
            "test_images",
            "train_images",
            {"test.csv": FILE_TABLE, "train.csv": OTHER_FILE_TABLE, "classes.csv": "a,b\nc,d\n"},
        ),
        ("test", "train", {"all.csv": TABLE_WITH_SPLITS}),
        (
            "test",
            "train",
            {
                "all.csv": format_table("path,y", "test/{row}.png,{name}")
                + format_table("", "train/{row}.png,{name}", range(6))
            },
        ),
        (
            "valid",
            "train",
            {"valid.csv": FILE_TABLE, "train.csv": OTHER_FILE_TABLE, "test.csv": format_table("file", "{row}.png")},
        ),
    ],
)
def test_file_names_repeated_across_splits(test, train, tables, tmp_path):
    write_other_images(write_images(tmp_path, test + "/{row}.png"), train + "/{row}.png")
    for name, text in tables.items():
        write_file(tmp_path / name, text)
    assert_samples(tmp_path)
    assert open_source(tmp_path).read("train").read() * 255 == pytest.approx(255 - IMAGES[:6], abs=1e-3)


def test_table_in_sibling_directory(tmp_path):
    path = write_file(write_images(tmp_path, "images/{row}.png") / "annotations/labels.csv", FILE_TABLE)
    assert_samples(tmp_path)
    assert_samples(path)


def test_table_labels_images_in_generic_directories(tmp_path):
    write_file(write_images(tmp_path, "images_part_{row}/{row}.png") / "labels.csv", FILE_TABLE)
    assert_samples(tmp_path)


def test_sample_submission_is_ignored(tmp_path):
    write_other_images(write_images(tmp_path, "train/a{row}.png"), "test/b{row}.png")
    write_file(tmp_path / "labels.csv", format_table("id,breed", "a{row},{name}"))
    write_file(tmp_path / "sample_submission.csv", format_table("id,breed", "b{row},cat", range(6)))
    assert_samples(tmp_path, "train")
    with pytest.raises(InputError, match=r"test in .* has no labels"):
        open_source(tmp_path).read("test")


def test_pixel_tables_written_by_pandas(tmp_path):
    rows = IMAGES.reshape(12, -1)
    cells = [" ".join(map(str, row)) for row in rows]
    pd.DataFrame({"emotion": LABELS, "pixels": cells, "Usage": "PublicTest"}).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame(rows).assign(label=LABELS).to_csv(tmp_path / "b.csv")
    pd.DataFrame(rows / 255).assign(label=LABELS).to_csv(tmp_path / "c.csv.gz", sep=";", decimal=",", index=False)
    pd.DataFrame(rows).assign(label=LABELS).iloc[:, ::-1].to_csv(tmp_path / "d.csv", index=False)
    pd.DataFrame(rows).to_csv(tmp_path / "unlabeled.csv", index=False)
    for name in ("a.csv", "b.csv", "c.csv.gz", "d.csv"):
        assert_samples(tmp_path / name, names=())
    assert np.allclose(open_source(tmp_path / "unlabeled.csv").read("unknown").read(), IMAGES / 255)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE_TABLE + "99.png,cat\n", "Line 14 .* '99.png', which is not under"),
        (FILE_TABLE + ",cat\n", "Line 14 .* '', which is not under"),
        (FILE_TABLE + "other/1.png,cat\n", "Line 14 .* 'other/1.png', which is not under"),
        ("Pets\n\n" + FILE_TABLE.replace("1.png,dog", "1.png,"), "Line 5 .* no label"),
        (FILE_TABLE.replace("1.png,dog", "1.png,#N/A"), "Line 3 .* no label"),
        (FILE_TABLE.replace("4.png,dog", "4.png,dog,big"), "Line 6 .* more cells"),
        (FILE_TABLE.replace("4.png,dog", "4.png,dog,,big"), "[Ll]ine 6"),
        (TABLES[6][0].replace("0.png, 1,0", "0.png, 1,1"), "Line 2 .* 2 classes marked"),
        (format_table("file,colour,kind", "{row}.png,red,{name}"), "which column .*colour, kind"),
        (format_table("file,class,target", "{row}.png,{name},{row}"), "disagree"),
        (TABLE_WITH_SPLITS.replace("cat,Test", "cat,extra", 1), "Line 2 .* 'extra'"),
        (format_pixel_table().replace("\n1,", "\n1,x", 1), "Line 3 .* not a number"),
        (format_pixel_table() + "1,2,3\n", "Line 14 .* missing"),
        (format_pixel_table("", "{number},{pixels}").replace(",", ",1,", 1), "no column of file names|missing"),
        (TABLES[6][0].replace("0.png, 1,0", "0.png, 1,maybe", 1), "Line 2 .* 'maybe' where"),
        (
            format_table("file,label", "{row}.png,{number}").replace("png,1", "png,1?", 1),
            "Line 3 .* among class numbers",
        ),
        (format_table("file,label", "{row}.png,{number}").replace("png,1", "png,-1"), "the label -1"),
        ("a,b\n1,2\n", "no column of file names"),
        ("file,label\n", "no rows"),
        ("", "no rows"),
        (FILE_TABLE.replace("cat", "café").encode("latin-1"), "not UTF-8"),
    ],
)
def test_invalid_table_error_names_line_and_cause(text, message, root):
    with pytest.raises(InputError, match=message):
        open_source(write_file(root / "labels.csv", text)).read("test")


def test_ambiguous_file_name_raises(tmp_path):
    write_other_images(write_images(tmp_path, "a/{row}.png"), "b/{row}.png")
    with pytest.raises(InputError, match=r"any of a/0\.png, b/0\.png"):
        open_source(write_file(tmp_path / "labels.csv", FILE_TABLE)).read("test")


def test_files_with_equal_wordnet_id_are_distinct(tmp_path):
    write_images(tmp_path, "images/n01440764_{row}.png")
    assert_samples(write_file(tmp_path / "labels.csv", format_table("id,label", "n01440764_{row},{name}")))
    write_file(tmp_path / "images/n01443537_1.png", IMAGES[0])
    with pytest.raises(InputError, match=r"'n01443537_2\.png', which is not under"):
        open_source(write_file(tmp_path / "labels.csv", "file,label\nn01443537_2.png,cat\n")).read("test")


@pytest.mark.parametrize(
    ("header", "line", "names"),
    [("cat,dog,sea lion", "{hot}", CLASS_NAMES), ("kind", "{name}", CLASS_NAMES), ("kind", "{number}", ())],
)
def test_notes_column_is_not_a_label_column(header, line, names, root):
    text = format_table(f"file,{header},notes", "{row}.png," + line + ",").replace(",\n", ",blurry\n", 1)
    assert_samples(write_file(root / "labels.csv", text), names=names)


@pytest.mark.parametrize(
    ("header", "held_out", "trained"),
    [("is_valid", "True", "False"), ("is_training_image", "0", "1"), ("is_train,isTest", "no,yes", "yes,no")],
)
def test_boolean_split_column_excludes_training_images(header, held_out, trained, tmp_path):
    write_other_images(write_images(tmp_path, "{row}.png"), "t{row}.png")
    text = format_table(f"file,label,{header}", "{row}.png,{name}," + held_out)
    path = write_file(tmp_path / "labels.csv", text + format_table("", "t{row}.png,{name}," + trained, range(6)))
    assert_samples(path)
    source = open_source(path)
    assert source.read("train").names == [f"t{row}.png" for row in range(6)]
    source.read("test")
    assert any("labels.csv (validation rows) is read" in note for note in source.notes) == (header == "is_valid")


def test_lone_boolean_column_is_the_label_column(root):
    dataset = open_source(write_file(root / "labels.csv", "file,is_valid\n0.png,1\n1.png,0\n")).read("test")
    assert dataset.labels.tolist() == [1, 0]


def test_boolean_split_column_is_not_a_class(root):
    dataset = open_source(write_file(root / "labels.csv", "file,label,is_test\n0.png,0,1\n1.png,1,0\n")).read("test")
    assert dataset.labels.tolist() == [0]
    assert dataset.class_names == ()
