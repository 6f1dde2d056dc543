import numpy as np
import pytest
import tensorflow as tf

from tfrobust.backends.layout import resolve_layout
from tfrobust.backends.tensorflow.network import compile_batched


@pytest.mark.parametrize(
    ("fixed_size", "image_count", "expected_sizes"), [(None, 1, [1]), (None, 18, [16] * 16 + [4] * 2), (3, 1, [3])]
)
def test_batches_are_padded_to_few_sizes_except_a_single_image(fixed_size, image_count, expected_sizes):
    def get_batch_size(images):
        return {"size": tf.fill(tf.shape(images)[:1], tf.shape(images)[0])}

    run = compile_batched(get_batch_size, resolve_layout((fixed_size, 2, 2, 1), None, 1), 64)
    assert run(np.zeros((image_count, 2, 2, 1)))["size"].tolist() == expected_sizes
