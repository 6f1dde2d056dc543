"""Suppression of TensorFlow's routine log messages, some of which are written before any log level applies."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def buffer_stderr() -> Iterator[None]:
    """Captures the process's standard error, and writes it out only if the context exits with an exception."""
    with tempfile.TemporaryFile() as buffer:
        sys.stderr.flush()
        stderr_descriptor = os.dup(2)
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        except Exception:
            buffer.seek(0)
            os.write(stderr_descriptor, buffer.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr_descriptor, 2)
            os.close(stderr_descriptor)


def start_tensorflow(*, verbose: bool) -> None:
    """Imports TensorFlow without its startup messages or, if `verbose`, enables all of its log messages."""
    if verbose:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
        return
    with buffer_stderr():
        import tensorflow as tf

        tf.config.list_physical_devices()
        tf.get_logger().setLevel("ERROR")
