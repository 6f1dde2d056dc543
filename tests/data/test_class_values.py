"""Matching of an option's class names to class indices."""

import pytest

from tfrobust.core.errors import InputError
from tfrobust.data.class_values import find_class_indices


@pytest.mark.parametrize(
    ("names", "class_names", "expected"),
    [
        pytest.param(["Deep Scratch", "0"], ["ok", "dent", "deep_scratch"], [2, 0], id="normalized_name_and_index"),
        pytest.param(["2"], [], [2], id="unnamed_classes"),
        pytest.param(["1", "3"], ["1", "2", "3"], [0, 2], id="numeric_names_are_not_indices"),
        pytest.param(["A", "a"], ["a", "A", "b"], [1, 0], id="exact_name_first"),
    ],
)
def test_names_are_matched(names, class_names, expected):
    assert find_class_indices(names, class_names, 3, "--costs") == expected


@pytest.mark.parametrize(
    ("names", "class_names", "message"),
    [
        (["dents"], ["ok", "dent", "scratch"], "Unknown class 'dents'. Did you mean 'dent'"),
        (["3"], ["ok", "dent", "scratch"], "Unknown class '3'"),
        (["0"], ["1", "2", "3"], "Unknown class '0'"),
        (["dent", "1"], ["ok", "dent", "scratch"], "names the class 'dent' twice"),
        (["crane"], ["crane", "crane", "hen"], r"indices \[0, 1\]"),
    ],
)
def test_unknown_repeated_or_ambiguous_name_is_refused(names, class_names, message):
    with pytest.raises(InputError, match=message):
        find_class_indices(names, class_names, 3, "--costs")
