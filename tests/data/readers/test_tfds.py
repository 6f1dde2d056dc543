import urllib.error
import urllib.request

import numpy as np
import pytest

from tests.data.samples import IMAGES, LABELS, assert_samples
from tfrobust.core.errors import InputError
from tfrobust.data.loading import load_data, open_source


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    import tensorflow_datasets

    monkeypatch.setattr(tensorflow_datasets.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tensorflow_datasets.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tensorflow_datasets


def define_dataset(tfds, name, splits, image_size=6, keys=None):
    """Defines a TFDS dataset from the images and labels in `splits`, and returns its name."""

    def get_info(self):
        features = {
            "image": tfds.features.Image(shape=(image_size, image_size, 3)),
            "label": tfds.features.ClassLabel(names=["z", "b", "a"]),
            "file": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=keys)

    members = {
        "VERSION": tfds.core.Version("1.0.0"),
        "__module__": __name__,
        "_info": get_info,
        "_split_generators": lambda self, manager: {
            key: self._generate_examples(*arrays) for key, arrays in splits.items()
        },
        "_generate_examples": lambda self, images, labels: (
            (index, {"image": images[index], "label": labels[index], "file": ""}) for index in range(len(images))
        ),
    }
    return type(name, (tfds.core.GeneratorBasedBuilder,), members).name


@pytest.mark.parametrize("image_size", [6, None])
def test_split_with_withheld_labels_is_skipped(tfds, image_size):
    splits = {"validation": (IMAGES, LABELS), "test": (IMAGES[:2], [-1, -1])}
    assert_samples(
        define_dataset(tfds, f"Own{image_size or 0}", splits, image_size, ("image", "label", "file")), names="zba"
    )


def test_specified_range_applies(tfds):
    assert (
        load_data(define_dataset(tfds, "OwnBinary", {"test": (np.uint8(IMAGES > 50), LABELS)}), data_range=(0, 1))[
            0
        ].max()
        == 1
    )


def test_unreachable_host_and_unknown_name_raise(tfds, monkeypatch):
    def raise_url_error(*arguments, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(urllib.request, "urlopen", raise_url_error)
    with pytest.raises(InputError, match=r"(?s)Cannot download kmnist.*directory of IDX files"):
        open_source("kmnist")
    with pytest.raises(InputError, match="not a file, a directory or a tensorflow-datasets name"):
        open_source("no_such_set")
