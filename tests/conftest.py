import os
import socket

import pytest
from hypothesis import settings

import tfrobust
from tests import kit

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Subprocesses of the tests share the GPU.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import tensorflow as tf

        if not tf.config.list_physical_devices("GPU"):
            pytest.skip("no GPU is available")


@pytest.fixture(autouse=True)
def block_other_hosts(monkeypatch):
    getaddrinfo = socket.getaddrinfo

    def resolve(host, *args, **kwargs):
        if host not in ("localhost", "127.0.0.1", "::1", None):
            pytest.fail(f"a test tried to reach {host}")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)


@pytest.fixture
def cli(capfd):
    """Runs a command line in this process, and returns its status, output and errors."""
    from tfrobust.cli.main import run_command_line

    def call(*arguments):
        capfd.readouterr()
        return run_command_line([str(argument) for argument in arguments]), *capfd.readouterr()

    return call


@pytest.fixture(scope="session")
def trained_model_path(tmp_path_factory):
    """The path of a model from `tfrobust.train`."""
    directory = tmp_path_factory.mktemp("trained_model")
    tfrobust.train("sample:mnist", directory, epochs=2, precision="float32", quiet=True)
    return directory / "model.keras"


@pytest.fixture(scope="session")
def keras_model_path(tmp_path_factory):
    """The path of a plain Keras model that takes pixels from 0 to 1 and ends in a softmax."""
    import keras

    keras.utils.set_random_seed(0)
    model = kit.build_small_cnn(keras)
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    x, y = kit.load_digits("train", 4000)
    model.fit(x, y, batch_size=64, epochs=3, verbose=0)
    path = tmp_path_factory.mktemp("keras_model") / "external.keras"
    model.save(path)
    return path
