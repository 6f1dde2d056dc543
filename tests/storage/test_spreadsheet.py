import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust.storage.spreadsheet import escape_cell, unescape_cell


@pytest.mark.parametrize(
    "text", ["007", "=x", "+1", "-a", "@a", "\t=1", "1e5", "1.50", "3/4", "SEPT2", "TRUE", "1" * 16]
)
def test_text_that_a_spreadsheet_would_convert_is_escaped(text):
    assert escape_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["cat", "0", "17", "3/007.png", "marmot", "T-shirt", "猫"])
def test_other_text_is_unchanged(text):
    assert escape_cell(text) == text


@given(st.text("'=07e.a -"))
def test_escaping_round_trips(text):
    assert unescape_cell(escape_cell(text)) == text
