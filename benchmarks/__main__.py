"""Runs benchmarks: python -m benchmarks [NAME...] [--dataset=mnist] [--photos=DIR --photo_model=FILE].

Timings require an otherwise idle machine.
"""

import importlib
from pathlib import Path

from absl import app, flags, logging

from tfrobust.backends.tensorflow.tf_logging import start_tensorflow
from tfrobust.core.runtime.gpu_memory import enable_memory_growth

# Each module defines `run_benchmark(fixtures)`, which yields lines of results.
_MODULES_BY_NAME = {
    "radius": "robustness.radius",
    "radius_photos": "robustness.radius_photos",
    "robust_accuracy": "robustness.robust_accuracy",
    "sharpening": "robustness.radius_interval",
    "corruptions": "robustness.corruptions",
    "forward": "checking.forward_pass",
    "epochs": "training.epoch_time",
    "probe": "training.probe_overhead",
    "training": "training.time_to_target",
    "adversarial": "training.adversarial",
    "augment": "training.augmentation",
    "frozen": "training.frozen_backbone",
    "whole": "checking.end_to_end",
    "wide": "checking.startup",
    "growth": "checking.dataset_size",
    "classes": "checking.class_count",
    "large_files": "checking.large_files",
    "backbone": "checking.photo_models",
    "rerun": "checking.result_cache",
    "cluster": "checking.cluster",
    "trial": "checking.preprocessing_validation",
    "detection": "deployment.ood_detection",
    "promise": "deployment.guarantees",
    "labels": "checking.label_errors",
    "serving": "deployment.serving",
    "shift": "deployment.drift",
    "class_shift": "deployment.class_drift",
    "costs": "deployment.costs",
    "miss_rate": "deployment.miss_rate",
    "gpu": "devices.gpu",
}
_MNIST = flags.DEFINE_string("dataset", "mnist", "Full MNIST: a TFDS name or a directory of IDX files.")
_FASHION_MNIST = flags.DEFINE_string(
    "others", "fashion_mnist", "Full Fashion-MNIST: a TFDS name or a directory of IDX files."
)
_CIFAR = flags.DEFINE_string(
    "cifar", "cifar10", "CIFAR-10: a TFDS name, or a directory with train and test class directories."
)
_CIFAR_MODELS = flags.DEFINE_list("cifar_models", [], "CIFAR-10 models with pixel range 0:1. Default: train three.")
_CIFAR_CORRUPTED = flags.DEFINE_string(
    "cifar_corrupted", None, "An .npz file of CIFAR-10-C images, with the arrays x, y, kind and severity."
)
_ROBUST_MODEL = flags.DEFINE_string("robust_model", None, "A PGD-trained MNIST model. Default: train one.")
_PHOTOS = flags.DEFINE_string("photos", None, "Class directories of ImageNet photos. Default: skip photo benchmarks.")
_PHOTO_MODEL = flags.DEFINE_string(
    "photo_model", None, "A Keras classifier for --photos, with pixel range 0:255 and logits as outputs."
)
_RARE_CLASS_LOGITS = flags.DEFINE_list(
    "rare_class_logits",
    [],
    "FILE:CLASS for each model: an .npz file with the arrays logits, labels and classes, and the name of its rare "
    "class. Default: only simulate.",
)
_WORK_DIRECTORY = flags.DEFINE_string("work", "runs/benchmarks", "The directory for generated models and data.")


def main(argv: list[str]) -> None:
    """Runs the benchmarks named in `argv[1:]`, or all if it is empty, and prints their results."""
    if unknown_names := set(argv[1:]) - set(_MODULES_BY_NAME):
        raise app.UsageError(
            f"Unknown benchmark {unknown_names.pop()}. Expected one of: {', '.join(_MODULES_BY_NAME)}."
        )
    if bool(_PHOTOS.value) != bool(_PHOTO_MODEL.value):
        raise app.UsageError("Pass both --photos and --photo_model, or neither.")
    logging.set_verbosity(logging.ERROR)
    enable_memory_growth()  # Benchmarks start `tfrobust` processes while this one holds the GPU.
    start_tensorflow(verbose=False)
    from benchmarks.fixtures import BenchmarkFixtures  # It imports TensorFlow, so it must follow `start_tensorflow`.

    fixtures = BenchmarkFixtures(
        mnist=_MNIST.value,
        fashion_mnist=_FASHION_MNIST.value,
        work_directory=Path(_WORK_DIRECTORY.value),
        cifar=_CIFAR.value,
        specified_cifar_models=tuple(map(Path, _CIFAR_MODELS.value)),
        cifar_corrupted=_CIFAR_CORRUPTED.value,
        specified_robust_model=_ROBUST_MODEL.value,
        photos=_PHOTOS.value,
        photo_model=_PHOTO_MODEL.value,
        rare_class_logits=tuple(_RARE_CLASS_LOGITS.value),
    )
    fixtures.work_directory.mkdir(parents=True, exist_ok=True)
    for name in argv[1:] or _MODULES_BY_NAME:
        module = importlib.import_module(f"benchmarks.{_MODULES_BY_NAME[name]}")
        print(f"\n{name}: {module.__doc__}", flush=True)
        for line in module.run_benchmark(fixtures):
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    app.run(main)
