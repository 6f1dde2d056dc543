"""Tests that rebuilding the classifier head preserves a model's outputs, for many architectures."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from scipy import special

import tfrobust
from tests import kit
from tfrobust.config.train import TrainConfig
from tfrobust.training.model_building.specification import TrainingModel
from tfrobust.training.plan import make_plan
from tfrobust.training.trainer.fitting import make_loss

IMAGE_SHAPE = (8, 8, 3)
IMAGES = np.random.default_rng(0).random((60, *IMAGE_SHAPE), np.float32)
LABELS = np.arange(60) % 3
TEST_IMAGES = IMAGES[:5]


def build_backbone(library=keras):
    return library.Sequential(
        [
            library.Input(IMAGE_SHAPE),
            library.layers.Conv2D(4, 3),
            library.layers.BatchNormalization(),
            library.layers.ReLU(),
            library.layers.GlobalAveragePooling2D(),
        ],
        name="backbone",
    )


def build_functional(*operations, shape=IMAGE_SHAPE, library=keras, **input_options):
    images = library.Input(shape, **input_options)
    tensor = images
    for operation in operations:
        tensor = operation(tensor)
    return library.Model(images, tensor)


class SubclassedModel(keras.Model):
    def __init__(self, backbone, class_count):
        super().__init__()
        self.backbone = backbone
        self.dropout = layers.Dropout(0.5)
        self.classifier = layers.Dense(class_count, "softmax")

    def call(self, images, training=False):
        return self.classifier(self.dropout(self.backbone(images), training=training))


class TensorFlowOpModel(keras.Model):
    """A model that cannot be inlined, because its TensorFlow ops reject symbolic Keras tensors."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.classifier = layers.Dense(3)

    def call(self, images):
        return tf.nn.softmax(self.classifier(tf.reduce_mean(images, [1, 2])))


class DoublingLayer(layers.Layer):
    def call(self, inputs):
        return 2 * inputs


def build_by_calling(model):
    model(IMAGES[:1])
    return model


def build_two_output_model():
    images = keras.Input(IMAGE_SHAPE)
    features = build_backbone()(images)
    return keras.Model(images, {name: layers.Dense(3, name=name)(features) for name in ("box", "category")})


def build_adapted_normalization_model():
    normalization = layers.Normalization()
    normalization.adapt(IMAGES)
    return build_functional(normalization, build_backbone(), layers.Dense(3))


def build_nested_head_model():
    head = keras.Sequential(
        [layers.Dense(5, "relu", name="duplicate"), layers.Dropout(0.1), layers.Dense(3, "softmax")]
    )
    return build_functional(layers.Rescaling(2.0, name="duplicate"), build_backbone(), head)


def build_keras2_model():
    return build_functional(
        lambda images: tf.nn.bias_add(images[..., ::-1], [0.1, 0.2, 0.3]) / 2.0 - 1.0,
        tf_keras.layers.DepthwiseConv2D(1),
        build_backbone(tf_keras),
        tf_keras.layers.Dense(3, "softmax"),
        library=tf_keras,
    )


def build_mixed_precision_model():
    return build_functional(
        layers.Flatten(), layers.Dense(5, "relu", dtype="mixed_float16"), layers.Dense(3, dtype="mixed_float16")
    )


MODEL_BUILDERS = {
    "nested backbone": lambda: build_functional(build_backbone(), layers.Dense(3), layers.Softmax()),
    "nested head": build_nested_head_model,
    "sequential": lambda: keras.Sequential([build_backbone(), layers.Dense(3, "sigmoid")]),
    "subclassed": lambda: build_by_calling(SubclassedModel(build_backbone(), 3)),
    "convolutional head": lambda: build_functional(
        layers.Conv2D(4, 3), layers.Conv2D(3, 1), layers.GlobalAveragePooling2D()
    ),
    "custom layer and lambda": lambda: build_functional(
        DoublingLayer(), layers.Lambda(lambda images: images + IMAGES[0]), build_backbone(), layers.Dense(3)
    ),
    "augmentation layer": lambda: build_functional(layers.RandomRotation(0.5), layers.Flatten(), layers.Dense(3)),
    "adapted normalization": build_adapted_normalization_model,
    "channels first": lambda: build_functional(layers.Flatten(), layers.Dense(3), shape=(3, 8, 8)),
    "flat input with a static batch size": lambda: build_functional(layers.Dense(3), shape=(192,), batch_size=1),
    "dynamic image size": lambda: build_functional(
        layers.Conv2D(4, 3), layers.GlobalMaxPooling2D(), layers.Dense(3), shape=(None, None, 3)
    ),
    "keras 2": build_keras2_model,
    "mixed precision": build_mixed_precision_model,
}


def adapt_model(model, labels=LABELS, **options):
    """Returns the `ModelSpecification` and the `TrainingModel` that `train` builds from `model`."""
    options |= {"classes": list("abc")[: labels.max() + 1], "trust_inputs": True, "precision": "float32"}
    plan = make_plan((IMAGES, labels), TrainConfig(model=model, **options))
    config = plan.config.resolve_defaults(plan.class_count)
    specification = plan.build_specification(config, make_loss(config).head)
    return specification, TrainingModel(specification, config)


def compute_outputs(model):
    """Returns the outputs for `TEST_IMAGES`, which are passed one at a time in the input layout of `model`."""
    images = TEST_IMAGES
    input_shape = tuple(model.inputs[0].shape[1:]) if hasattr(model, "inputs") else IMAGE_SHAPE
    if input_shape == (IMAGE_SHAPE[2], *IMAGE_SHAPE[:2]):
        images = images.transpose(0, 3, 1, 2)
    elif len(input_shape) < 3:
        images = images.reshape(len(images), *input_shape)
    return np.concatenate([model(tf.constant(image[None]), training=False) for image in images])


def compute_logits(training_model):
    return training_model.compute_logits(tf.constant(TEST_IMAGES), training=False).numpy()


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_clone_has_the_same_outputs_and_separate_weights(name):
    model = MODEL_BUILDERS[name]()
    specification, training_model = adapt_model(model, freeze=True)
    expected = compute_outputs(model)
    assert compute_outputs(specification.model) == pytest.approx(expected, abs=5e-3 if "mixed" in name else 1e-5)
    assert not set(map(id, model.weights)) & set(map(id, specification.model.weights + training_model.model.weights))
    assert {layer.compute_dtype for layer in specification.model.layers} == {"float32"}
    assert compute_logits(training_model).argmax(1).tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: build_by_calling(TensorFlowOpModel()),
        lambda: build_functional(build_backbone(), layers.Dense(3), DoublingLayer(), layers.Softmax()),
    ],
)
def test_model_without_an_exact_head_is_trained_end_to_end(build_model):
    model = build_model()
    specification, training_model = adapt_model(model)
    assert specification.head_layer_names == ()
    assert special.softmax(compute_logits(training_model), axis=1) == pytest.approx(compute_outputs(model), abs=1e-5)


def test_changing_a_head_that_cannot_be_located_raises():
    with pytest.raises(tfrobust.InputError, match="Cannot locate a single final dense layer"):
        adapt_model(build_by_calling(TensorFlowOpModel()), head="evidential")


def test_output_option_selects_the_output():
    model = build_two_output_model()
    specification, _ = adapt_model(model, output="category")
    assert compute_outputs(specification.model) == pytest.approx(model(TEST_IMAGES)["category"].numpy(), abs=1e-5)


def test_single_sigmoid_output_is_preserved_unless_the_head_changes():
    model = build_functional(build_backbone(), layers.Dense(1, "sigmoid"))
    expected = compute_outputs(model)
    specification, training_model = adapt_model(model, LABELS % 2)
    assert compute_outputs(specification.model) == pytest.approx(expected, abs=1e-6)
    assert special.softmax(compute_logits(training_model), axis=1)[:, 1:] == pytest.approx(expected, abs=1e-6)
    abstaining_specification, _ = adapt_model(model, LABELS % 2, head="abstain")
    assert abstaining_specification.model.output_shape == (None, 3)


@pytest.mark.parametrize(("family", "class_name"), [("flipout", "FlipoutDense"), ("sparse_vd", "SparseDense")])
def test_variational_layers_replace_the_dense_head_and_reuse_its_weights(family, class_name):
    model = build_nested_head_model()
    specification, training_model = adapt_model(model, layers=family, freeze=True)
    head_layers = [specification.model.get_layer(name) for name in specification.head_layer_names]
    trainable_variables = training_model.trainable_submodel.trainable_variables
    assert [type(layer).__name__ for layer in head_layers] == [class_name, "Dropout", class_name]
    assert compute_outputs(specification.model) == pytest.approx(compute_outputs(model), abs=1e-2)
    assert {variable.path.split("/")[-2] for variable in trainable_variables} == set(specification.new_layer_names)


def test_new_head_outputs_logits_with_the_same_class_probabilities():
    model = MODEL_BUILDERS["nested backbone"]()
    specification, _ = adapt_model(model, head="abstain")
    logits = compute_outputs(specification.model)
    assert logits.shape == (5, 4)
    assert special.softmax(logits[:, :3], axis=1) == pytest.approx(compute_outputs(model), abs=0.03)


@pytest.mark.parametrize(("shuffle_labels", "expected"), [(False, ()), (True, ("tfrobust_head_softmax",))])
def test_output_layer_at_chance_level_is_trained_as_a_new_layer(keras_model_path, shuffle_labels, expected):
    images, labels = kit.load_digits()
    if shuffle_labels:
        labels = np.random.default_rng(0).permutation(labels)
    plan = make_plan((images, labels), TrainConfig(model=keras_model_path, classes=list("abcdefghij")))
    assert plan.build_specification(plan.config, "softmax").new_layer_names == expected
