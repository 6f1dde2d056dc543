import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust.core.keywords import format_for_caller


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Add --input_range=0:1.", 'Add input_range="0:1".'),
        ("Add --input_range=0:1,0:255 to go on", 'Add input_range="0:1,0:255" to go on'),
        ("--max_error=0.05: too low (--limit=100).", "max_error=0.05: too low (limit=100)."),
        ("--input_range=(0, 1, 2): expected two.", "input_range=(0, 1, 2): expected two."),
        ("Try --require='ece<=0.1, nll<1'.", "Try require='ece<=0.1, nll<1'."),
        ("Add --noflip or --noise=0.1\nor --overwrite", "Add flip=False or noise=0.1\nor overwrite=True"),
        ("Choose another --out.", "Choose another `out`."),
        ("Give --import=layers.py, or --ood=a/b.", 'Give imports="layers.py", or ood="a/b".'),
        ("--out=my runs/a is taken", "out=my runs/a is taken"),
        ("Run `tfrobust train --epochs=2`, or add --quiet.", "Run `tfrobust train --epochs=2`, or add quiet=True."),
        ("tfrobust check a --limit=1. Add --quiet.", "tfrobust check a --limit=1. Add quiet=True."),
    ],
)
def test_flags_are_rewritten_as_keywords(message, expected):
    assert format_for_caller(message) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Cannot read runs/--limit=5/model.keras.",
        "models--timm--resnet18 and a--seed=1",
        "Cannot read /data/my --old run/a.keras",
        "Cannot read --out/a.keras or --limit.keras",
        "No class '--seed'.",
        "Run pip install --upgrade keras.",
        "Next:\n  tfrobust export 'my runs/a.keras' --dataset=test.npz --input_range=0:1 --trust_model\n",
    ],
)
def test_paths_and_commands_are_unchanged(text):
    assert format_for_caller(text) == text


@given(st.lists(st.sampled_from(["--limit", "--out=a", "--quiet", "--fit=crop", " ", ". ", ", ", "\n", "x", "/"])))
def test_rewriting_is_idempotent(tokens):
    rewritten_message = format_for_caller("".join(tokens))
    assert format_for_caller(rewritten_message) == rewritten_message
