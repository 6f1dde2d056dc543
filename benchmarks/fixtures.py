"""The datasets and models that the benchmarks have in common."""

import dataclasses
import functools
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import tfrobust
from benchmarks.models.cifar import train_cifar_model
from benchmarks.models.imagenet import load_pretrained_model
from benchmarks.timing import ResourceUsage, measure_process
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.loading import open_source

type LabeledImages = tuple[np.ndarray, np.ndarray]

PHOTO_GEOMETRY = Geometry((224, 224, 3))
PHOTOS_REQUIRED_MESSAGE = "Skipped: --photos and --photo_model are required."


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkFixtures:
    """The values of the command-line flags, and the files derived from them, which are cached in `work_directory`.

    `photos` and `photo_model` are both set or both None.
    """

    mnist: str
    fashion_mnist: str
    work_directory: Path
    cifar: str
    specified_cifar_models: tuple[Path, ...]
    cifar_corrupted: str | None
    specified_robust_model: str | None
    photos: str | None
    photo_model: str | None
    photo_range: str = "0:255"
    rare_class_logits: tuple[str, ...] = ()

    def load_mnist(self, split: str) -> LabeledImages:
        """Returns the images, in [0, 1], and the labels of the MNIST `split`."""
        return tfrobust.load_data(self.mnist, split)

    def load_photos(self, count: int) -> LabeledImages:
        """Returns a seeded sample of `count` photos, in [0, 1] and stretched to 224×224, and their labels."""
        dataset = open_source(self.photos).read("test").sample(count, 0).with_geometry(PHOTO_GEOMETRY)
        return dataset.read(), dataset.y_true

    @functools.cached_property
    def mnist_test_file(self) -> Path:
        """An .npz file of the MNIST test split, as uint8."""
        images, labels = self.load_mnist("test")
        path = self.work_directory / "test.npz"
        np.savez(path, x=np.rint(images * 255).astype(np.uint8), y=labels)
        return path

    def get_mnist_model(self, network: str = "table1", seed: int = 1, **options: Any) -> Path:
        """Returns the path of a `network` trained with `seed` and the `train` `options`, by default for one epoch."""
        path = self.work_directory / f"{network}_{seed}" / "model.keras"
        if not path.exists():
            options.setdefault("epochs", 1)
            tfrobust.train(self.mnist, path.parent, network=network, seed=seed, quiet=True, **options)
        return path

    @functools.cached_property
    def cifar_models(self) -> tuple[Path, ...]:
        """The paths of `--cifar_models`, or of three built-in networks trained for two epochs."""
        if self.specified_cifar_models:
            return self.specified_cifar_models
        paths = {name: self.work_directory / f"cifar_{name}" / "model.keras" for name in ("cnn1", "cnn2", "mlp")}
        for network, path in paths.items():
            if not path.exists():
                tfrobust.train(self.cifar, path.parent, network=network, epochs=2, quiet=True)
        return tuple(paths.values())

    def get_keras_cifar_model(self, architecture: str) -> Path:
        """Returns the path of a model of `models.cifar.ARCHITECTURES`, trained by `model.fit`."""
        if not (path := self.work_directory / f"{architecture}.keras").exists():
            train_cifar_model(architecture, *tfrobust.load_data(self.cifar, "train")).save(path)
        return path

    def get_imagenet_model(self, architecture: str) -> Path:
        """Returns the path of a pretrained model of `models.imagenet.ARCHITECTURES`."""
        if not (path := self.work_directory / f"pretrained_{architecture}.keras").exists():
            load_pretrained_model(architecture).save(path)
        return path

    @property
    def robust_model(self) -> Path:
        """The path of `--robust_model`, or of an MNIST model trained with PGD."""
        if self.specified_robust_model:
            return Path(self.specified_robust_model)
        return self.get_mnist_model("cnn1", seed=7, epochs=3, adversarial=0.3, adversarial_steps=7)

    @property
    def report_directory(self) -> Path:
        """The output directory of `measure_check`."""
        return self.work_directory / "report"

    def measure_check(self, *arguments: Any) -> ResourceUsage:
        """Runs `tfrobust check` with `arguments` as a process, with an empty result cache."""
        shutil.rmtree(self.report_directory, ignore_errors=True)
        return measure_process("tfrobust", "check", *arguments, f"--out={self.report_directory}")
