import pickle

import pytest

from tests.data.samples import write_file
from tfrobust.core.errors import InputError
from tfrobust.data.class_names import normalize_class_name, read_class_names, resolve_class_names

CLASS_NAMES = ("sea lion", "cat", "dog")
LINE_FORMATS = [
    "sea lion\ncat\ndog\n",
    "0 sea lion\n1 cat\n2 dog",
    "1. sea lion\n2. cat\n3. dog",
    "1: cat\n0: sea lion\n2: dog",
    "0 - sea lion\n1 - cat\n2 - dog",
    "Pets\n====\nsea lion\ncat\ndog",
    "sea lion,0\ndog,2\ncat,1",
    '"sea lion",\n"cat",\n"dog"',
    "sea lion, cat, dog",
    "class\nsea lion\ncat\ndog",
    "Classes:\nsea lion\ncat\ndog",
    "# Our pets\nsea lion\ncat\ndog",
    "Our pets\n\n0 sea lion\n1 cat\n2 dog",
    "Our pets\nid,Class Name,count\n2,dog,7\n0,sea lion,5\n1,cat,3",
    "label,name\n0,sea lion\n1,cat\n2,dog",
    "label|name\n0|sea lion\n1|cat\n2|dog",
]
JSON_FORMATS = [
    '["sea lion", "cat", "dog"]',
    '{"cat": 1, "dog": 2, "sea lion": 0}',
    '{"1": "cat", "0": "sea lion", "2": "dog"}',
    '{"architectures": ["ViT"], "id2label": {"0": "sea lion", "1": "cat", "2": "dog"}, "label2id": {"cat": "1"}}',
    '{"class_names": ["sea lion", "cat", "dog"]}',
    '[{"id": 1, "name": "cat"}, {"id": 0, "name": "sea lion"}, {"id": 2, "name": "dog"}]',
    "{0: 'sea lion',\n 1: 'cat',\n 2: 'dog'}",
]


@pytest.mark.parametrize("text", LINE_FORMATS + JSON_FORMATS)
def test_class_file_encodings_and_delimiters(text, tmp_path):
    variants = [
        text,
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
    ]
    variants += ["\n" + text.replace("\n", " \n\n")]
    if text in LINE_FORMATS:
        variants += [text.replace(",", ";"), text.replace(",", "\t")]
    for variant in variants:
        assert read_class_names(write_file(tmp_path / "classes.txt", variant)) == CLASS_NAMES
    assert read_class_names(
        write_file(tmp_path / "classes.txt", text.upper().replace('"ID"', '"id"').replace('"NAME"', '"name"'))
    ) == tuple(map(str.upper, CLASS_NAMES))


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "10"),
        ("1 euro", "2 euro", "3 euro"),
        ("10 cents", "20 pence", "50 yen"),
        ("class 0", "class 1"),
        ("bottle", "label", "cap"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus", "crane", "crane"),
    ],
)
def test_names_resembling_indices_or_headers_are_preserved(names, tmp_path):
    assert read_class_names(write_file(tmp_path / "classes.txt", "\n".join(names))) == names


def test_lists_and_text():
    assert read_class_names(CLASS_NAMES) == CLASS_NAMES
    assert read_class_names("sea lion, cat,dog") == CLASS_NAMES
    assert read_class_names([3, 1]) == ("3", "1")


def test_imagenet_names_match_by_wordnet_id(tmp_path):
    index = '{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]}'
    names = read_class_names(write_file(tmp_path / "imagenet_class_index.json", index))
    assert names == ("n01440764_tench", "n01443537_goldfish")
    assert normalize_class_name(names[0]) == normalize_class_name("n01440764")
    assert normalize_class_name(names[0]) == normalize_class_name("n01440764 tench, Tinca tinca")
    assert normalize_class_name(names[0]) != normalize_class_name(names[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 cat\n2 dog\n3 pig", "indices 0, 2, 3"),
        ('{"1": "cat", "2": "dog"}', "indices 1, 2"),
        ('{"size": "big"}', "no list of classes"),
        ('["cat", null]', "None as a class name"),
        ("cat,,dog", "Class 1 has no name"),
        ("\n", "names no classes"),
        ("cat\ndog".encode("utf-16-le"), "byte order mark"),
        ("café\ndog".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_class_file_raises(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_class_names(write_file(tmp_path / "classes.txt", text))


def test_missing_class_file_raises():
    with pytest.raises(InputError, match="does not exist"):
        read_class_names("labels.txt")


@pytest.mark.parametrize(("class_count", "expected"), [(2, ("logo", "text")), (3, ("label", "logo", "text"))])
def test_class_count_decides_whether_first_line_is_a_header(tmp_path, class_count, expected):
    (tmp_path / "classes.txt").write_text("label\nlogo\ntext\n")
    names = read_class_names(read_class_names(tmp_path / "classes.txt"))
    assert resolve_class_names(pickle.loads(pickle.dumps(names)), class_count) == expected
