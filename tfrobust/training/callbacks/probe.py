"""Callbacks that log Nakajima's neuron coverage statistics after each epoch."""

import math
from typing import Any

import keras
import numpy as np
import pandas as pd

from tfrobust.backends.dispatch import DataInfo
from tfrobust.backends.tensorflow.live_model import open_live_model
from tfrobust.core.errors import NotFiniteError
from tfrobust.core.heads import HEADS
from tfrobust.core.parsers import make_choice_parser
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.core.runtime.progress import log_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source
from tfrobust.metrics.coverage import compute_coverage, compute_coverage_statistics, get_coverage_skip_reason
from tfrobust.models.predict import predict
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.reporting.probe_report import PROBE_FILES, plot_probe, write_probe_report
from tfrobust.storage.files import StrPath
from tfrobust.storage.output_directory import lock_output_directory


class CoverageProbe(keras.callbacks.Callback):
    """Logs the neuron coverage of the penultimate layer on held-out images after each epoch.

    An image's coverage is the fraction of neurons that it activates. The callback adds these metrics to the logs, so
    list it before the callbacks that read them:

    - `coverage_mean` (μ), `coverage_std` (σ) and `coverage_cv` (σ/μ), over the images.
    - `never_firing`: the fraction of neurons that no image activates.
    - `mean_confidence` (p̄): the mean confidence in the predicted class.
    - `probe_accuracy`, if the images have labels.

    Args:
        images: Held-out images, preprocessed for the model: an array, `(images, labels)` or a dataset object.
        labels: Class indices, if `images` contains none.
        layer: Name of the layer to read. Defaults to the penultimate layer.
        output: Name of the output with the class scores, in a model with several outputs.
        threshold: A neuron is active if its output exceeds this value.
        head: Name of the classifier head, if it cannot be inferred from the model's graph or loss.
        limit: Maximum number of images to use. None uses all.
        out: Directory to which `probe.csv` and `probe.png` are written when training ends.

    Attributes:
        history: For each epoch, its metrics and its 1-based number, `epoch`.

    Raises:
        InputError: If `images` cannot be read or `head` is unknown. When training begins, if `layer` or `output`
            does not exist or `out` cannot be written.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> images = rng.random((16, 4, 4, 1), np.float32)
        >>> labels = np.arange(16) % 2
        >>> layers = [keras.layers.Flatten(), keras.layers.Dense(8, "relu"), keras.layers.Dense(2, "softmax")]
        >>> model = keras.Sequential([keras.Input((4, 4, 1)), *layers])
        >>> model.compile("adam", "sparse_categorical_crossentropy")
        >>> probe = CoverageProbe(images[8:], labels[8:])
        >>> history = model.fit(images[:8], labels[:8], epochs=2, callbacks=[probe], verbose=0)
        >>> len(history.history["coverage_cv"])
        2
    """

    _preprocessing = Preprocessing()

    def __init__(
        self,
        images: Any,
        labels: Any = None,
        *,
        layer: str | None = None,
        output: str | None = None,
        threshold: float = 0.0,
        head: str | None = None,
        limit: int | None = 1000,
        out: StrPath | None = None,
    ) -> None:
        super().__init__()
        source = open_source(images if labels is None else (images, labels), name="the probe's images", raw=True)
        self._dataset = source.read("validation").sample(limit, seed=0)
        self._threshold = threshold
        self._output_directory = out
        self._model_options: dict[str, Any] = {
            "layer": layer,
            "output": output,
            "head": head and make_choice_parser(HEADS)(head),
        }
        self.history: list[dict[str, float]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        """Resets `history`, and validates the output directory and the model so that errors precede the training."""
        self.history = []
        self._live_model: PreprocessedModel | None = None
        with lock_output_directory(self._output_directory, "train", PROBE_FILES):
            pass
        if self.model.built:  # Otherwise the first batch builds it.
            self._get_live_model()

    def _get_live_model(self) -> PreprocessedModel:
        """Returns a view of `self.model` that follows its weights. The first call traces it."""
        if self._live_model is None:
            height, width, channel_count = self._dataset.shape
            backend = open_live_model(
                self.model,
                DataInfo((height, width), channel_count),
                data_format=self._preprocessing.data_format,
                **self._model_options,
            )
            self._live_model = PreprocessedModel(backend, self._preprocessing)
            self._coverage_skip_reason = get_coverage_skip_reason(backend.info, self._threshold)
            if self._coverage_skip_reason:
                log_progress(f"CoverageProbe skips the coverage metrics: {self._coverage_skip_reason}.")
        return self._live_model

    def _compute_metrics(self) -> dict[str, float]:
        model = self._get_live_model()
        was_active = np.zeros(1, bool)

        def reduce_features(features: np.ndarray) -> dict[str, np.ndarray]:
            nonlocal was_active
            was_active = was_active | (features.max(axis=0) > self._threshold)
            return {"coverage": compute_coverage(features, self._threshold)}

        outputs = predict(model, self._dataset, None if self._coverage_skip_reason else reduce_features)
        logits = outputs.logits.astype(np.float64)
        metrics = {"mean_confidence": float(model.head.compute_mean_confidences(logits, np).max(axis=1).mean())}
        if outputs.feature_columns:
            mean, stddev = compute_coverage_statistics(outputs.feature_columns["coverage"])
            metrics |= {
                "coverage_mean": mean,
                "coverage_std": stddev,
                "coverage_cv": stddev / mean if mean else math.nan,
                "never_firing": float(1 - was_active.mean()),
            }
        if self._dataset.labels is not None:
            y_pred = model.head.compute_class_scores(logits, np).argmax(axis=1)
            metrics["probe_accuracy"] = float((y_pred == self._dataset.labels).mean())
        return metrics

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        """Adds the metrics of `epoch` to `history` and `logs`. They are NaN if the model's outputs are not finite."""
        try:
            metrics = self._compute_metrics()
        except NotFiniteError:  # The training loop decides whether divergence ends the run.
            metrics = {key: math.nan for row in self.history[-1:] for key in row if key != "epoch"}
        self.history.append({"epoch": epoch + 1, **metrics})
        if logs is not None:
            logs.update(metrics)

    def on_train_end(self, logs: Any = None) -> None:
        """Writes the report if `out` is set."""
        if self._output_directory is not None:
            self.write(self._output_directory)

    def to_frame(self) -> pd.DataFrame:
        """Returns `history` as a DataFrame with one row for each epoch."""
        return pd.DataFrame(self.history)

    def plot(self) -> Any:
        """Returns a Matplotlib figure of σ/μ, μ and p̄ by epoch."""
        return plot_probe(self.history)

    def write(self, folder: StrPath) -> None:
        """Writes `probe.csv` and `probe.png`.

        Args:
            folder: The output directory. It is created if it does not exist.

        Raises:
            InputError: If the directory is locked by another run, or has files of these names that tfrobust did not
                write.
        """
        with (
            lock_output_directory(folder, "train", PROBE_FILES) as directory,
            directory.stage_files() as staging_directory,
        ):
            write_probe_report(staging_directory, self.history)


class HeldOutProbe(CoverageProbe):
    """The coverage probe of `train`, which applies the model's preprocessing itself.

    Args:
        dataset: Validation images with values in [0, 1].
        preprocessing: Converts the images to the model's inputs.
        layer: Name of the layer to read, or None for the penultimate layer.
        last_epoch_only: Whether to skip earlier epochs, since a pass through a frozen backbone costs more than an
            epoch of its classifier head.
    """

    def __init__(
        self, dataset: ImageDataset, preprocessing: Preprocessing, layer: str | None, *, last_epoch_only: bool
    ) -> None:
        super().__init__(dataset, layer=layer)
        self._preprocessing = preprocessing
        self._last_epoch_only = last_epoch_only

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        """Adds the metrics to `history` and `logs`, unless `last_epoch_only` excludes `epoch`."""
        if not self._last_epoch_only or epoch + 1 == self.params["epochs"]:
            super().on_epoch_end(epoch, logs)
