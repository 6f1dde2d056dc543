import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.data.samples import IMAGES, LABELS, assert_samples, write_images
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source

from_slices = tf.data.Dataset.from_tensor_slices
ONE_HOT_LABELS = np.eye(3)[LABELS]


class ShufflingDataset(keras.utils.PyDataset):
    num_batches = 3

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)
        self.on_epoch_end()

    def __getitem__(self, index):
        rows = self.order[index * 5 :][:5]
        return IMAGES[rows] / 255, ONE_HOT_LABELS[rows]

    def on_epoch_end(self):
        self.order = self.random.permutation(12)


def erase_static_shape(image, label):
    return tf.numpy_function(lambda values: values, [image], tf.uint8), label


@pytest.mark.parametrize(
    "make_dataset",
    [
        ShufflingDataset,
        lambda: from_slices((IMAGES, LABELS)).shuffle(12, reshuffle_each_iteration=True),
        lambda: from_slices((IMAGES, LABELS)).shuffle(12, reshuffle_each_iteration=True).batch(7),
        lambda: from_slices((IMAGES.reshape(12, -1), LABELS)).batch(4, drop_remainder=True),
        lambda: from_slices(({"input": IMAGES}, LABELS)).batch(5),
        lambda: from_slices(({"image": IMAGES}, {"label": LABELS})).batch(5),
        lambda: from_slices({"image": IMAGES, "label": LABELS, "id": LABELS}),
        lambda: from_slices((IMAGES, ONE_HOT_LABELS)),
        lambda: from_slices((IMAGES, LABELS, LABELS)).batch(8),
        lambda: from_slices((IMAGES, LABELS)).map(erase_static_shape),
        lambda: from_slices((IMAGES, ONE_HOT_LABELS)).map(erase_static_shape),
        lambda: from_slices((IMAGES, LABELS)).batch(6).map(erase_static_shape),
    ],
)
def test_element_structures_that_keras_accepts(make_dataset):
    assert_samples(make_dataset(), names=())


@pytest.mark.parametrize("batch_size", [None, 3, 6])
@pytest.mark.parametrize("labels", [LABELS, ONE_HOT_LABELS, None])
def test_grayscale_images_without_channel_axis(batch_size, labels):
    tf_dataset = from_slices(IMAGES[..., 0] if labels is None else (IMAGES[..., 0], labels))
    dataset = open_source(tf_dataset.batch(batch_size) if batch_size else tf_dataset).read("test")
    assert dataset.read() == pytest.approx(IMAGES[..., :1] / 255)


def test_class_names_of_keras_loader_are_preserved(tmp_path):
    tf_dataset = keras.utils.image_dataset_from_directory(write_images(tmp_path), image_size=(6, 6), verbose=False)
    assert assert_samples(tf_dataset, data_range=(0, 255)).has_directory_labels


@pytest.mark.parametrize(
    ("make_dataset", "message"),
    [
        (lambda: from_slices((IMAGES, LABELS)).repeat(), "is infinite"),
        (lambda: from_slices(({"a": IMAGES, "b": IMAGES}, LABELS)), "keys a, b"),
        (lambda: from_slices((["a.png"], [0])), "not pixels"),
    ],
)
def test_invalid_dataset_raises(make_dataset, message):
    with pytest.raises(InputError, match=message):
        open_source(make_dataset()).read("test")
