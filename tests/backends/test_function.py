import numpy as np
import pytest
from scipy import special

import tfrobust
from tests.backends.models import (
    IMAGES,
    LABELS,
    PHOTOS,
    assert_close,
    get_open_error,
    open_test_model,
    predict_probabilities,
)

WEIGHTS = np.random.default_rng(0).normal(0, 0.2, (784, 10))


def compute_logits(images):
    return images.reshape(len(images), -1) @ WEIGHTS


def compute_probabilities(images):
    return special.softmax(compute_logits(images), axis=1)


def predict_in_unit_range(images):
    assert images.min() >= 0
    assert images.max() <= 1
    return compute_probabilities(images)


def predict_in_place(images):
    images *= 2
    return compute_probabilities(images / 2)


@pytest.mark.parametrize(
    "function",
    [
        compute_logits,
        compute_probabilities,
        predict_in_unit_range,
        predict_in_place,
        lambda x: compute_probabilities(x).tolist(),
        lambda x: {"p": compute_probabilities(x)},
    ],
)
def test_function_outputs_become_probabilities(function):
    images = IMAGES.copy()
    model = open_test_model(function)
    assert_close(predict_probabilities(model, images), compute_probabilities(IMAGES))
    assert (images == IMAGES).all()
    assert model.info.digest is None
    assert "Python function" in model.info.no_gradient_reason


def test_single_probability_and_named_output():
    assert_close(
        predict_probabilities(open_test_model(lambda x: compute_probabilities(x)[:, 0]))[:, 1],
        compute_probabilities(IMAGES)[:, 0],
    )
    assert_close(
        predict_probabilities(open_test_model(lambda x: (x, compute_logits(x)), output="1")),
        compute_probabilities(IMAGES),
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda x: compute_logits(x).argmax(axis=1), "not a score for each class"),
        (lambda x: compute_logits(x)[:1], "a row for each image"),
        (lambda x: None, "not a score for each class"),
        (lambda x: x @ WEIGHTS, "does not run on float32 images of 28×28×1"),
        (WEIGHTS, "of type ndarray"),
    ],
)
def test_invalid_function_error_messages(source, message):
    assert message in get_open_error(source)


def test_sigmoid_outputs_require_head_flag():
    def predict(images):
        return special.expit(compute_logits(images))

    assert "--head=sigmoid" in get_open_error(predict, preprocessing={"range": (0, 1)})
    assert_close(open_test_model(predict, head="sigmoid").compute_class_scores(IMAGES), compute_logits(IMAGES), 1e-3)
    assert_close(open_test_model(predict, head="softmax").compute_class_scores(IMAGES), predict(IMAGES))


def test_unbounded_scores_within_0_to_1_are_logits():
    model = open_test_model(lambda images: images[:, 14, 10:20, 0], preprocessing={"range": (0, 1)})
    assert_close(model.compute_class_scores(IMAGES), IMAGES[:, 14, 10:20, 0])


def test_mixed_image_sizes_require_image_size_flag():
    assert "--image_size" in get_open_error(compute_logits, PHOTOS)


def test_check_of_function_matches_keras_model(trained_model):
    models = {"model": trained_model, "function": lambda images: trained_model(images).numpy()}
    report = tfrobust.check(models, (IMAGES, LABELS), input_range=(0, 1), checks="coverage", quiet=True)
    frame = report.to_frame()[["accuracy", "ece", "nll"]]
    assert frame.loc["function"].tolist() == pytest.approx(frame.loc["model"].tolist(), abs=1e-5)
    assert "Python function" in report.models["function"]["skipped"]["coverage"]
