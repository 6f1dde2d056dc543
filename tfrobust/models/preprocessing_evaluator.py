"""Evaluates one model under different preprocessing configurations, on nested samples of a dataset."""

import copy
import dataclasses
import math

import numpy as np

from tfrobust.core.heads import HEADS
from tfrobust.core.model import Model
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.data.dataset import ImageDataset
from tfrobust.metrics.chance import compute_kappa
from tfrobust.metrics.predictions import Predictions
from tfrobust.models.preprocessed import ModelExecutionError, translate_execution_errors

_MAX_SMALL_IMAGE_AREA = 64 * 64
_SMALL_IMAGE_SAMPLE_SIZES = (128, 512, 2048)
_LARGE_IMAGE_SAMPLE_SIZES = (32, 96, 256)


@dataclasses.dataclass(frozen=True, eq=False)
class PreprocessingResult:
    """A model's results under one preprocessing configuration.

    Attributes:
        predictions: The per-image predictions.
        median_margin: The median difference between the two highest logits.
    """

    predictions: Predictions
    median_margin: float

    @property
    def image_count(self) -> int:
        """The number of evaluated images."""
        return len(self.predictions.y_true)

    @property
    def accuracy(self) -> float:
        """The fraction of correct predictions."""
        return float(self.predictions.is_correct.mean())

    @property
    def nll(self) -> float:
        """The mean negative log-likelihood."""
        return float(self.predictions.nll.mean())

    @property
    def kappa(self) -> float:
        """Cohen's κ."""
        return compute_kappa(self.predictions.y_true, self.predictions.y_pred)


class PreprocessingEvaluator:
    """Runs `backend` on prefixes of a shuffled sample of `dataset`, and caches the logits for each preprocessing.

    The labels of `dataset` must be the model's output indices.

    Attributes:
        info: The model's info.
        sample_sizes: The increasing prefix lengths for sequential testing.
        dataset: The shuffled sample.
    """

    def __init__(self, backend: Model, dataset: ImageDataset) -> None:
        self.info = backend.info
        is_small = math.prod(self.info.shape[:2]) <= _MAX_SMALL_IMAGE_AREA
        sample_sizes = _SMALL_IMAGE_SAMPLE_SIZES if is_small else _LARGE_IMAGE_SAMPLE_SIZES
        self.sample_sizes = sorted({min(sample_size, len(dataset)) for sample_size in sample_sizes})
        indices = dataset.choose_indices(self.sample_sizes[-1], seed=0)
        self.dataset = dataset.take(np.random.default_rng(0).permutation(indices))
        self._backend = backend
        self._logit_batches: dict[Preprocessing, list[np.ndarray]] = {}
        self._is_planar = False

    def with_planar_images(self) -> "PreprocessingEvaluator":
        """Returns an evaluator of the same images that fills the input tensor one channel at a time."""
        evaluator = copy.copy(self)
        evaluator._logit_batches = {}
        evaluator._is_planar = True
        return evaluator

    def compute_logits(self, preprocessing: Preprocessing, image_count: int) -> np.ndarray:
        """Returns the logits `[S,image_count,K]` of the first images under `preprocessing`. They can be NaN."""
        batches = self._logit_batches.setdefault(preprocessing, [])
        uncached_images = self.dataset.take(slice(sum(batch.shape[1] for batch in batches), image_count))
        geometry = preprocessing.to_geometry(self.info.shape)
        for _, images in uncached_images.with_geometry(geometry).iterate_batches(self.info.batch_size):
            inputs = preprocessing.normalize(images)
            if self._is_planar:
                inputs = inputs.transpose(0, 3, 1, 2).reshape(inputs.shape)
            with translate_execution_errors():
                batches.append(self._backend.forward(inputs)[0])
        return np.concatenate(batches, axis=1)[:, :image_count]

    def evaluate(
        self, preprocessing: Preprocessing, image_count: int, *, deduplicate: bool = False
    ) -> PreprocessingResult:
        """Returns the result on the first `image_count` images. With `deduplicate`, duplicates count once."""
        sample = self.dataset.take(slice(image_count))
        head = HEADS[self.info.head]
        rows = sample.find_unique()[0] if deduplicate else slice(None)
        logits = self.compute_logits(preprocessing, image_count)[:, rows]
        with np.errstate(invalid="ignore"):
            top_two_logits = np.partition(head.get_class_logits(logits[0]), -2, axis=1)[:, -2:]
            median_margin = float(np.median(np.ptp(top_two_logits, axis=1)))
            return PreprocessingResult(Predictions.from_logits(head, logits, sample.y_true[rows]), median_margin)

    def can_run(self, preprocessing: Preprocessing) -> bool:
        """Returns whether the model runs under `preprocessing`. A model can assert that its inputs are in range."""
        try:
            self.compute_logits(preprocessing, self.sample_sizes[0])
        except ModelExecutionError:
            return False
        return True
