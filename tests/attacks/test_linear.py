import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from tfrobust.attacks.linear import solve_linear_step


@given(st.integers(0, 1000))
def test_linf_step_matches_linear_program(seed):
    generator = np.random.default_rng(seed)
    image = generator.normal(0.5, 0.5, 12).clip(0, 1)
    gradient = generator.normal(size=12)
    margin = 0.6 * np.abs(gradient * (image - (gradient < 0))).sum()
    constraints = np.vstack([np.c_[np.eye(12), -np.ones(12)], np.c_[-np.eye(12), -np.ones(12)], np.r_[gradient, 0]])
    bounds = [*zip(-image, 1 - image, strict=True), (0, None)]
    expected = optimize.linprog(np.eye(13)[-1], constraints, np.r_[np.zeros(24), -margin], bounds=bounds).fun
    [step] = solve_linear_step(image[None], gradient[None], np.array([margin]), np.inf)
    assert np.abs(step).max() == pytest.approx(expected, rel=0.02)
    assert step @ gradient == pytest.approx(-margin, rel=0.01)
