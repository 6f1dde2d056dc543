"""GPU memory growth, for the processes that tfrobust owns: the command line and Dask workers."""

import os


def enable_memory_growth() -> None:
    """Makes TensorFlow allocate GPU memory on demand instead of all at once, unless the environment says otherwise.

    TensorFlow reads the variable when it first uses a GPU, so this need not import it.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
