import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from tfrobust.backends.output_scores import OutputKind, infer_output_spec
from tfrobust.core.hashing import compute_digest

LOGITS = np.random.default_rng(0).normal(0, 3, (8, 5))
PROBABILITIES = special.softmax(LOGITS, axis=1)


def infer_and_convert(rows, head=None):
    spec = infer_output_spec([rows], head)
    return spec, spec.to_logits(rows, np)


@given(st.integers(0, 2**31), st.integers(2, 1000), st.floats(0.01, 30), st.sampled_from([np.float16, np.float32]))
def test_probabilities_and_logits_are_distinguished(seed, class_count, std, dtype):
    logits = np.random.default_rng(seed).normal(0, std, (8, class_count))
    assert infer_output_spec([logits.astype(dtype)]).kind == OutputKind.LOGITS
    assert infer_output_spec([special.softmax(logits, axis=1).astype(dtype)]).kind == OutputKind.SOFTMAX


@pytest.mark.parametrize("rows", [LOGITS, PROBABILITIES, PROBABILITIES * 100, np.log(PROBABILITIES)])
def test_every_output_kind_gives_same_probabilities(rows):
    spec, logits = infer_and_convert(rows)
    assert special.softmax(logits, axis=1) == pytest.approx(PROBABILITIES)
    assert spec.note is None


def test_scores_in_unit_interval_are_logits_unless_head_is_specified():
    rows = special.expit(LOGITS)
    spec, logits = infer_and_convert(rows)
    assert (logits == rows).all()
    assert "--head=sigmoid" in spec.note
    assert infer_and_convert(rows, "sigmoid")[1] == pytest.approx(LOGITS)


def test_single_unit_is_probability_only_in_unit_interval():
    expected = np.hstack([np.zeros((8, 1)), LOGITS[:, :1]])
    assert infer_and_convert(special.expit(LOGITS[:, :1]))[1] == pytest.approx(expected)
    assert infer_and_convert(LOGITS[:, :1])[1] == pytest.approx(expected)


def test_value_contradicting_inferred_kind_becomes_nan():
    assert np.isnan(infer_and_convert(np.array([[0.3], [0.61]]))[0].to_logits(np.array([[2.0]]), np)[0, 1])


@pytest.mark.parametrize("class_count", [5, 1000])
@pytest.mark.parametrize("unit", [1, 1 / 256, np.float32(0.003911)])
def test_quantized_zeros_give_finite_logits_and_preserve_probabilities(class_count, unit):
    probabilities = special.softmax(np.random.default_rng(0).normal(0, 4, (8, class_count)), axis=1)
    steps = np.minimum(np.rint(probabilities * 256), 255).astype(np.float32)
    spec, logits = infer_and_convert(steps * unit)
    assert (steps == 0).any()
    assert np.isfinite(logits).all()
    assert "steps of 1/256" in spec.note
    assert special.softmax(logits, axis=1) == pytest.approx(steps / steps.sum(axis=1, keepdims=True), abs=0.003)


def test_rounded_and_one_hot_probabilities_get_notes():
    probabilities = special.softmax(np.random.default_rng(0).normal(0, 3, (8, 100)), axis=1)
    assert "steps of 1/100" in infer_and_convert(probabilities.round(2))[0].note
    assert "only probabilities of 0 and 1" in infer_and_convert(np.eye(3))[0].note


def test_negative_infinite_log_probability_becomes_finite():
    assert np.isfinite(infer_and_convert(np.array([[0, -np.inf], [np.log(0.5)] * 2]))[1]).all()


def test_pixel_range_with_nan_outputs_is_ignored():
    assert infer_output_spec([PROBABILITIES, np.full_like(PROBABILITIES, np.nan)]).kind == OutputKind.SOFTMAX


@pytest.mark.parametrize(
    ("rows", "stored_digest"),
    [
        ([[1.0, 0.0], [0.0, 1.0]], "246157aba69af54283764508b9e6b7e3"),
        ([[0.25, 0.75], [3 / 256, 253 / 256]], "9f4b45692329b5c94deb19df30a8ef1c"),
        ([[0.2, 0.8], [0.6, 0.9]], "687828eb75ef88728205bf8078eb0f88"),
    ],
    ids=["one_hot", "quantized", "unit_interval"],
)
def test_digest_with_note_is_stable(rows, stored_digest):
    """Checkpoints and exports store digests that cover the text of the note."""
    assert compute_digest(infer_output_spec([np.array(rows)]).to_digest_record()) == stored_digest
