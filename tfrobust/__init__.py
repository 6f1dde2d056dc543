"""Evaluate image classifiers, select the one to deploy, and calibrate when it abstains.

Public names are imported on first use, so `import tfrobust` does not start TensorFlow and defines no flags.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"
__all__ = [
    "Annealing",
    "CoverageProbe",
    "InputError",
    "MachineError",
    "Report",
    "check",
    "export",
    "layers",
    "load_data",
    "losses",
    "monitor",
    "train",
]

from tfrobust.core.keywords import set_flag_provider
from tfrobust.core.runtime.cpu_features import read_cpu_features

if TYPE_CHECKING:
    from tfrobust import layers, losses
    from tfrobust.commands.check import check
    from tfrobust.commands.export import export
    from tfrobust.commands.monitor import monitor
    from tfrobust.commands.train import train
    from tfrobust.core.errors import InputError, MachineError
    from tfrobust.data.loading import load_data
    from tfrobust.reporting.report import Report
    from tfrobust.training.callbacks.annealing import Annealing
    from tfrobust.training.callbacks.probe import CoverageProbe

_MODULE_BY_NAME = {
    "Annealing": "training.callbacks.annealing",
    "CoverageProbe": "training.callbacks.probe",
    "InputError": "core.errors",
    "MachineError": "core.errors",
    "Report": "reporting.report",
    "check": "commands.check",
    "export": "commands.export",
    "load_data": "data.loading",
    "monitor": "commands.monitor",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(f"tfrobust.{_MODULE_BY_NAME[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"tfrobust.{name}")
    raise AttributeError(f"module 'tfrobust' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


set_flag_provider(lambda: importlib.import_module("tfrobust.cli.commands").list_keyword_flags())

# TensorFlow reads these once, on import. By default it logs two lines for each frozen graph. Without AVX-512, its
# oneDNN kernels convolve a batch of one image hundreds of times slower than its Eigen kernels.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if read_cpu_features() & {"avx2", "avx512f"} == {"avx2"}:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# If Keras is already imported, registering the layers and losses for `keras.models.load_model` adds no startup time.
if "keras" in sys.modules:
    importlib.import_module("tfrobust.layers")
    importlib.import_module("tfrobust.losses")
