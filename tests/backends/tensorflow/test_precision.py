import pytest
import tensorflow as tf

from tfrobust.backends.tensorflow.precision import disable_tf32

is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.mark.parametrize("setting", [False, True])
def test_tf32_setting_is_restored_after_overlapping_contexts(setting):
    tf.config.experimental.enable_tensor_float_32_execution(setting)
    first = disable_tf32()
    second = disable_tf32()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not is_tf32_enabled()
    second.__exit__(None, None, None)
    assert is_tf32_enabled() == setting
