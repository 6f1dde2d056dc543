"""TensorFlow 1 SavedModels. Payloads only create a marker file in the test's directory."""

import numpy as np
import pytest
import tensorflow as tf

from tests import kit
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model

v1 = tf.compat.v1
DIGITS = kit.load_digits(count=3)[0]


def compute_scores(directory, **options):
    return load_tensorflow_model(directory, **options).model.signatures["serving_default"](image=DIGITS)["p"]


def test_init_op_that_writes_a_file_requires_trust(tmp_path):
    marker = tmp_path / "ran"
    kit.save_session_model(tmp_path / "m", lambda x: x[:, 14, 9:19, 0], lambda: tf.io.write_file(str(marker), "x"))
    with pytest.raises(InputError, match=r"WriteFile.*trust_model"):
        load_tensorflow_model(tmp_path / "m")
    assert not marker.exists()
    np.testing.assert_array_equal(compute_scores(tmp_path / "m", trusted=True), DIGITS[:, 14, 9:19, 0])
    assert marker.exists()


def test_ops_outside_the_serving_graph_are_pruned(tmp_path):
    """Teachable Machine's exports keep the operations that restored their weights from a checkpoint."""

    def build(x):
        scale = tf.Variable(3.0)
        session = v1.get_default_session()
        session.run(scale.initializer)
        checkpoint = tf.train.Checkpoint(scale=scale)
        checkpoint.restore(checkpoint.save(str(tmp_path / "checkpoint"))).run_restore_ops()
        v1.summary.scalar("scale", scale)
        v1.add_to_collection("train_op", tf.io.write_file(str(tmp_path / "ran"), "x"))
        return x[:, 14, 9:19, 0] * scale

    kit.save_session_model(tmp_path / "m", build)
    np.testing.assert_allclose(compute_scores(tmp_path / "m"), DIGITS[:, 14, 9:19, 0] * 3)
    assert not (tmp_path / "ran").exists()


def test_signature_that_reads_a_checkpoint_is_rejected(tmp_path):
    def build(x):
        [scale] = tf.raw_ops.RestoreV2(
            prefix=str(tmp_path / "other"), tensor_names=["a"], shape_and_slices=[""], dtypes=[tf.float32]
        )
        return x[:, 14, 9:19, 0] * scale

    kit.save_session_model(tmp_path / "m", build)
    with pytest.raises(InputError, match="RestoreV2"):
        load_tensorflow_model(tmp_path / "m")


def test_trusted_label_table_is_read_from_assets(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("cat\ndog\n")
    with tf.Graph().as_default(), v1.Session() as session:
        images = v1.placeholder(tf.float32, [None, 28, 28, 1])
        v1.lookup.StaticHashTable(v1.lookup.TextFileInitializer(str(labels), tf.int64, -1, tf.string, -2), "")
        inputs_and_outputs = {"image": images}, {"p": images[:, 14, 9:11, 0]}
        v1.saved_model.simple_save(session, str(tmp_path / "m"), *inputs_and_outputs, v1.tables_initializer())
    labels.unlink()
    np.testing.assert_array_equal(compute_scores(tmp_path / "m", trusted=True), DIGITS[:, 14, 9:11, 0])
