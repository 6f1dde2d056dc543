"""Unsafe and ordinary SavedModels. Payloads only create a marker file in the test's directory."""

import numpy as np
import pytest
import tensorflow as tf

from tests.backends.tensorflow.loading.files import IMAGES
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
from tfrobust.backends.tensorflow.private_api import SavedModel


def save_model(directory, effect=lambda: None, **options):
    module = tf.Module()
    module.scale = tf.Variable(2.0)

    def serve(x):
        tf.function(lambda: [effect(), None][1], autograph=False)()
        return {"scores": x[:, 0, 0] * module.scale}

    tf.saved_model.save(module, str(directory), tf.function(serve, [tf.TensorSpec([None, 4, 4, 3])], False, **options))


def edit_meta_graph(directory, change):
    saved = SavedModel.FromString((directory / "saved_model.pb").read_bytes())
    change(saved.meta_graphs[0])
    (directory / "saved_model.pb").write_bytes(saved.SerializeToString())


@pytest.mark.parametrize(
    "operation", ["WriteFile", "ReadFile", "PyFunc", "PrintV2", "GenerateVocabRemapping", "SaveV2"]
)
def test_ops_with_side_effects_are_rejected(operation, tmp_path):
    marker = str(tmp_path / "ran")
    effect = {
        "WriteFile": lambda: tf.io.write_file(marker, "x"),
        "ReadFile": lambda: tf.io.read_file(marker),
        "PyFunc": lambda: tf.numpy_function(lambda: np.float32(0), [], tf.float32),
        "PrintV2": lambda: tf.print("x", output_stream=f"file://{marker}"),
        "GenerateVocabRemapping": lambda: tf.raw_ops.GenerateVocabRemapping(
            new_vocab_file=marker, old_vocab_file=marker, new_vocab_offset=0, num_new_vocab=1
        ),
        "SaveV2": lambda: tf.raw_ops.SaveV2(prefix=marker, tensor_names=["a"], shape_and_slices=[""], tensors=[1]),
    }[operation]
    save_model(tmp_path / "m", effect)
    with pytest.raises(InputError, match=f"{operation}.*trust_model"):
        load_tensorflow_model(tmp_path / "m")
    assert not list(tmp_path.glob("ran*"))


def test_function_cannot_shadow_a_disallowed_op(tmp_path):
    save_model(tmp_path, lambda: tf.io.write_file(str(tmp_path / "ran"), "x"))
    edit_meta_graph(
        tmp_path, lambda meta_graph: meta_graph.graph_def.library.function.add(signature={"name": "WriteFile"})
    )
    with pytest.raises(InputError, match="WriteFile"):
        load_tensorflow_model(tmp_path)


@pytest.mark.parametrize("reference_type", ["call", "gradient", "attribute", "interface"])
def test_saver_is_checked_if_it_is_reachable(reference_type, tmp_path):
    def add_saver_reference(meta_graph):
        library = meta_graph.graph_def.library
        [saver] = [function for function in library.function if "traced_save" in function.signature.name]
        serving_function = next(function for function in library.function if "serve" in function.signature.name)
        if reference_type == "call":
            serving_function.node_def.add(name="more", op=saver.signature.name)
        elif reference_type == "gradient":
            library.gradient.add(function_name=serving_function.signature.name, gradient_func=saver.signature.name)
        elif reference_type == "attribute":
            serving_function.attr["backward_function_name"].s = saver.signature.name.encode()
        else:
            saver.attr["api_implements"].s = b"lstm"

    save_model(tmp_path)
    edit_meta_graph(tmp_path, add_saver_reference)
    with pytest.raises(InputError, match="SaveV2"):
        load_tensorflow_model(tmp_path)


def test_load_xla_compiled_model(tmp_path):
    save_model(tmp_path, jit_compile=True)
    serve = load_tensorflow_model(tmp_path).model.signatures["serving_default"]
    np.testing.assert_allclose(serve(x=IMAGES)["scores"], IMAGES[:, 0, 0] * 2)


def test_load_model_that_decodes_images(tmp_path):
    def serve(encoded):
        def decode(file):
            return tf.image.resize(tf.io.decode_image(file, 3, expand_animations=False), (1, 1))[0, 0]

        return {"scores": tf.map_fn(decode, encoded, fn_output_signature=tf.float32)}

    tf.saved_model.save(tf.Module(), str(tmp_path), tf.function(serve, [tf.TensorSpec([None], tf.string)], False))
    png = tf.io.encode_png(np.full((1, 2, 2, 3), (10, 20, 30), np.uint8))
    scores = load_tensorflow_model(tmp_path).model.signatures["serving_default"](encoded=png)["scores"]
    assert scores.numpy().tolist() == [[10, 20, 30]]


def test_latest_version_is_loaded(tmp_path):
    save_model(tmp_path / "9")
    save_model(tmp_path / "10")
    assert load_tensorflow_model(tmp_path).files == (tmp_path / "10",)
    assert load_tensorflow_model(tmp_path / "10/saved_model.pb").files == (tmp_path / "10",)


def test_missing_variables_directory_is_reported(tmp_path):
    save_model(tmp_path)
    (tmp_path / "variables").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="lacks the variables directory"):
        load_tensorflow_model(tmp_path)
