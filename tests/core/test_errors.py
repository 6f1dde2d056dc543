import errno
import os
import pickle
import tempfile

import pytest

from tfrobust.core.errors import (
    DivergenceError,
    InputError,
    MachineError,
    as_input_error,
    require_known_format,
    translate_resource_errors,
)
from tfrobust.core.keywords import use_flag_syntax


class ResourceExhaustedError(Exception):
    """TensorFlow raises an exception of this name for both exhausted memory and a full disk."""


def test_message_keeps_flags_and_str_shows_keywords():
    error = InputError("Add --trust_model.")
    assert error.message == "Add --trust_model."
    assert str(error) == "Add trust_model=True."
    with use_flag_syntax():
        assert str(error) == "Add --trust_model."
    assert str(error) == "Add trust_model=True."


def test_wrapped_error_is_converted_to_keywords_once():
    def format_wrapped_error():
        inner_error = InputError("Give --input_range=0:1, or --import.")
        return str(InputError(f"a.keras: {inner_error} Or --limit=5."))

    assert format_wrapped_error() == 'a.keras: Give input_range="0:1", or `imports`. Or limit=5.'
    with use_flag_syntax():
        assert format_wrapped_error() == "a.keras: Give --input_range=0:1, or --import. Or --limit=5."


def test_input_error_is_picklable():
    restored = pickle.loads(pickle.dumps(DivergenceError("Lower --learning_rate.")))
    assert type(restored) is DivergenceError
    assert restored.message == "Lower --learning_rate."


def test_resource_error_is_picklable_with_its_report():
    with pytest.raises(MachineError) as error_info, translate_resource_errors():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    error_info.value.report = {"table": 1}
    restored = pickle.loads(pickle.dumps(error_info.value))
    assert type(restored) is error_info.type
    assert str(restored) == str(error_info.value)
    assert restored.report == {"table": 1}


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), OSError, f"directory {tempfile.gettempdir()} is full"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), OSError, "TMPDIR"),
        (RuntimeError("Can't write data (errno = 28, error message = 'No space left on device')"), OSError, "is full"),
        (ResourceExhaustedError("/tmp/x/variables; No space left on device [Op:SaveV2]"), OSError, "is full"),
        (ResourceExhaustedError("failed to allocate"), MemoryError, "Out of memory"),
        (MemoryError(), MemoryError, "Out of memory"),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_resource_error_is_not_reported_as_input_error(error, expected_type, expected_message, is_wrapped):
    with (
        pytest.raises(MachineError, match=expected_message) as error_info,
        as_input_error("Cannot open a.keras", "Install Keras 2."),
    ):
        if is_wrapped:
            raise ValueError("Could not deserialize") from error
        raise error
    assert isinstance(error_info.value, expected_type)
    assert "Keras" not in str(error_info.value)


def test_keyboard_interrupt_is_not_reported_as_input_error():
    with pytest.raises(KeyboardInterrupt), as_input_error("Cannot open a.keras"):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()


def test_exception_that_the_caller_is_handling_is_ignored():
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(InputError, match="Cannot open: bad header"), as_input_error("Cannot open"):
            raise ValueError("bad header")  # noqa: B904


def test_newer_format_error_names_both_formats():
    with pytest.raises(InputError, match=r"a\.json is from a newer tfrobust: it has format 7, .* up to format 2"):
        require_known_format("a.json", 7, 2)
