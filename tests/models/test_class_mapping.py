"""Labels are mapped to outputs by name, or else by a convention that the predictions confirm."""

import shutil

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model

CLASS_NAMES = ("apple", "bean", "carrot", "date", "egg", "fig", "grape", "pear", "pepper", "plum")
IMAGES, LABELS = kit.load_digits(count=200)
IS_CORRECT = build_digit_model().compute_class_scores(IMAGES).argmax(1) == LABELS


def measure_accuracy(model, dataset, **options):
    report = tfrobust.check({"model": model}, dataset, checks="coverage", quiet=True, **options)
    return report.figures("model")["accuracy"]


def write_named_directories(root, **replacements):
    names = [replacements.get(CLASS_NAMES[label], CLASS_NAMES[label]) for label in LABELS]
    return kit.write_class_directories(root, IMAGES, names)


def build_separable_problem(class_count):
    """Returns a model that predicts the index of the brightest pixel, and 15 images and labels for each class."""
    labels = np.arange(15 * class_count) % class_count
    images = np.random.default_rng(0).random((len(labels), 16)) * 0.3 + np.eye(16)[labels] * 0.7
    return NumpyModel(20 * np.eye(16, class_count), shape=(4, 4, 1)), images.reshape(-1, 4, 4, 1), labels


@pytest.mark.parametrize("class_names", [["label", "logo", "text"], ["logo", "text"]])
def test_output_count_determines_whether_class_file_has_header(class_names, tmp_path):
    (tmp_path / "classes.txt").write_text("label\nlogo\ntext")
    model = NumpyModel(np.eye(784)[:, : len(class_names)])
    entry = kit.check_model(model, (IMAGES, LABELS % 2), classes=tmp_path / "classes.txt", trust_inputs=True)
    assert list(entry["class_names"]) == class_names


def test_class_names_match_case_insensitively(tmp_path):
    dataset = write_named_directories(tmp_path, carrot="Carrot", plum="PLUM")
    assert measure_accuracy(build_digit_model(class_names=CLASS_NAMES), dataset) == IS_CORRECT.mean()
    assert measure_accuracy(build_digit_model(), dataset, classes=",".join(CLASS_NAMES)) == IS_CORRECT.mean()


def test_unknown_class_name_raises_with_nearest_match(tmp_path):
    dataset = write_named_directories(tmp_path, pepper="red pepper")
    with pytest.raises(tfrobust.InputError, match=r"does not know: red pepper.*same as 'pepper'"):
        measure_accuracy(build_digit_model(class_names=CLASS_NAMES), dataset, trust_inputs=True)


def test_missing_class_directory_requires_class_names(tmp_path):
    dataset = write_named_directories(tmp_path / "data")
    shutil.rmtree(dataset / "bean")
    (tmp_path / "labels.txt").write_text("".join(f"{index} {name}\n" for index, name in enumerate(CLASS_NAMES)))
    accuracy = measure_accuracy(build_digit_model(), dataset, classes=tmp_path / "labels.txt")
    assert accuracy == pytest.approx(IS_CORRECT[LABELS != 1].mean())
    with pytest.raises(tfrobust.InputError, match=r"9 class directories.*classes"):
        measure_accuracy(build_digit_model(), dataset)


def test_class_name_count_must_equal_output_count():
    with pytest.raises(tfrobust.InputError, match=r"names 2 classes.*has 10"):
        measure_accuracy(build_digit_model(), (IMAGES, LABELS), classes=["cat", "dog"])


def test_one_based_labels_require_classes_option():
    dataset = (IMAGES, LABELS + 1)
    with pytest.raises(tfrobust.InputError, match="has the label 10"):
        measure_accuracy(build_digit_model(), dataset)
    assert measure_accuracy(build_digit_model(), dataset, classes=list(map(str, range(1, 11)))) == IS_CORRECT.mean()


@pytest.mark.parametrize("missing_name", [None, "5"])
@pytest.mark.parametrize("sort", [sorted, list], ids=["lexicographic", "numeric"])
def test_order_of_numeric_directories_is_inferred_from_predictions(sort, missing_name, tmp_path):
    model, images, labels = build_separable_problem(11)
    kit.write_class_directories(tmp_path, images, np.array(sort(map(str, range(11))))[labels])
    if missing_name:
        shutil.rmtree(tmp_path / missing_name)
    assert measure_accuracy(model, tmp_path) == 1


@pytest.mark.parametrize(("names", "missing_name"), [(["0", "1", "2", "4", "5"], "5"), (["1", "10", "2"], "10")])
def test_missing_numeric_directory_does_not_silently_remap_classes(names, missing_name, tmp_path):
    model, images, labels = build_separable_problem(len(names))
    kit.write_class_directories(tmp_path, images, np.array(names)[labels])
    assert measure_accuracy(model, tmp_path) == 1
    shutil.rmtree(tmp_path / missing_name)
    with pytest.raises(tfrobust.InputError, match="another order"):
        measure_accuracy(model, tmp_path)
    assert measure_accuracy(model, tmp_path, classes=names) == 1


def test_ambiguous_order_of_numeric_directories_raises(tmp_path):
    _, images, labels = build_separable_problem(11)
    kernel = np.random.default_rng(0).normal(size=(16, 11)) * 1e-3
    untrained_model = NumpyModel(kernel, 5 * np.eye(11)[0], shape=(4, 4, 1))
    with pytest.raises(tfrobust.InputError, match=r"(?s)are integers.*classes="):
        measure_accuracy(untrained_model, kit.write_class_directories(tmp_path, images, labels))
