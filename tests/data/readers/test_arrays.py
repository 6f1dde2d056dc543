import numpy as np
import pytest

from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples
from tfrobust.core.errors import InputError
from tfrobust.data.loading import load_data


def test_text_labels_are_indexed_in_sorted_order():
    assert assert_samples((IMAGES[::-1], [CLASS_NAMES[label] for label in LABELS[::-1]])).has_directory_labels


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS[:-1]), "12 images but labels"),
        ((IMAGES, LABELS + 0.5), "or integers from 0"),
        ((IMAGES, np.ones((12, 3))), "not one-hot"),
        ((IMAGES, np.array(["cat", None] * 6)), "labels such as None"),
        ((IMAGES * np.nan, LABELS), "NaN"),
        ((IMAGES[:0], LABELS[:0]), "no images"),
        (([IMAGES[0], IMAGES[1, :3]], LABELS[:2]), "one size"),
        ((np.random.default_rng(0).random((12, 3072)), LABELS), "Reshape them"),
        (IMAGES, "no labels"),
    ],
)
def test_invalid_arrays_raise(data, message):
    with pytest.raises(InputError, match=message):
        load_data(data)
