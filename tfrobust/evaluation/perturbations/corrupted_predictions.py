"""The pipeline that corrupts images in background threads, resizes them for a model, and records its predictions."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tfrobust.core.results import Table
from tfrobust.core.runtime.prefetch import prefetch_map
from tfrobust.corruptions import SEVERITY_COUNT, corrupt, draw_cells
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.resizing import resize
from tfrobust.evaluation.perturbations.image_cache import ImageCache
from tfrobust.evaluation.perturbations.image_sizes import get_working_side_length
from tfrobust.metrics.predictions import Predictions
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.stats.image_random import ImageRandom

_PIXELS_PER_CHUNK = 1_500_000


@dataclasses.dataclass(frozen=True)
class CorruptionPlan:
    """The parameters that, with an image's id, determine all of its corruptions.

    Attributes:
        suite: The name of the corruption suite.
        kinds: The corruption kinds. The cell of kind index k and severity s is k·`SEVERITY_COUNT` + s − 1.
        draws_per_image: The number of cells to apply to each image.
        seed: The seed of the cells and of the corruptions' noise.
        image_cache: Keeps the corrupted images for the next model.
    """

    suite: str
    kinds: tuple[str, ...]
    draws_per_image: int
    seed: int
    image_cache: ImageCache = dataclasses.field(compare=False)

    def assign_cells(self, ids: np.ndarray) -> np.ndarray:
        """Returns the cells `[N,draws]` to apply to the images with `ids` `[N]`."""
        return draw_cells(ImageRandom(ids).fork(self.seed), len(self.kinds), self.draws_per_image)

    def apply(self, images: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Corrupts `images` `[N,H,W,C]` with `ids` `[N]`, and returns uint8 images `[N·draws,H,W,C]`."""
        cells = self.assign_cells(ids)
        corrupted = np.empty((*cells.shape, *images.shape[1:]), np.uint8)
        for cell in np.unique(cells).tolist():
            kind_index, severity_index = divmod(cell, SEVERITY_COUNT)
            rows, columns = np.nonzero(cells == cell)
            random = ImageRandom(ids[rows]).fork(self.seed)
            kind = self.kinds[kind_index]
            corrupted[rows, columns] = corrupt(images[rows], self.suite, kind, severity_index + 1, random)
        return corrupted.reshape(-1, *images.shape[1:])


def _generate_corrupted_stacks(dataset: ImageDataset, plan: CorruptionPlan, side_length: int) -> Iterator[np.ndarray]:
    """Yields the corrupted images in the order of `dataset`, in stacks of equal shape."""
    ids = dataset.ids

    def corrupt_chunk(indices: np.ndarray) -> list[np.ndarray]:
        images = dataset.read_unresized(indices, side_length)
        groups = [list(rows) for _, rows in itertools.groupby(range(len(images)), lambda row: images[row].shape)]
        return [plan.apply(np.stack([images[row] for row in rows]), ids[indices[rows]]) for rows in groups]

    pixel_count = min(side_length**2, math.prod(dataset.stored_shape[:2])) if dataset.stored_shape else side_length**2
    chunk_count = min(len(dataset), math.ceil(len(dataset) * plan.draws_per_image * pixel_count / _PIXELS_PER_CHUNK))
    chunks = np.array_split(np.arange(len(dataset)), chunk_count)
    return itertools.chain.from_iterable(prefetch_map(corrupt_chunk, chunks))


def predict_corrupted(model: PreprocessedModel, dataset: ImageDataset, plan: CorruptionPlan) -> Table:
    """Runs `model` on the corruptions of `dataset` that `plan` specifies.

    Returns:
        A table with `cell`, `correct` and `confidence` `[N,draws]`, and each image's mean `corruption_accuracy`.
    """
    side_length = get_working_side_length(model.info.shape)
    batch_size = model.info.batch_size
    cache_key = (plan.suite, plan.kinds, plan.draws_per_image, plan.seed, side_length, dataset.ids.tobytes())
    stacks = plan.image_cache.get_or_generate(cache_key, lambda: _generate_corrupted_stacks(dataset, plan, side_length))
    batches = itertools.batched(itertools.chain.from_iterable(stacks), batch_size, strict=False)

    labels = dataset.y_true.repeat(plan.draws_per_image)
    batch_predictions = []
    for batch_index, images in enumerate(prefetch_map(lambda batch: resize(batch, model.geometry), batches)):
        batch_labels = labels[batch_index * batch_size :][: len(images)]
        batch_predictions.append(Predictions.from_logits(model.head, model.forward(images)[0], batch_labels))
    predictions = Predictions.concatenate(batch_predictions)
    is_correct = predictions.is_correct.reshape(-1, plan.draws_per_image)
    return {
        "id": dataset.ids,
        "cell": plan.assign_cells(dataset.ids).astype(np.uint8),
        "correct": is_correct,
        "confidence": predictions.confidence.reshape(is_correct.shape),
        "corruption_accuracy": is_correct.mean(axis=1),
    }
