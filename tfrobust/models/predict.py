"""The inference loop, shared by checks, exports, monitoring and the probe."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tfrobust.core.model import Model
from tfrobust.core.outputs import Outputs
from tfrobust.core.runtime.progress import ProgressCallback
from tfrobust.data.dataset import ImageDataset

FeatureReducer = Callable[[np.ndarray], Mapping[str, np.ndarray]]


def predict_batches(
    model: Model,
    dataset: ImageDataset,
    reduce_features: FeatureReducer | None = None,
    advance_progress: ProgressCallback | None = None,
) -> Iterator[Outputs]:
    """Yields the outputs of `model` one batch at a time, so that memory use is independent of the dataset's size.

    Args:
        model: The model to run.
        dataset: Images at the model's input size.
        reduce_features: Reduces a batch's features `[N,D]` to the arrays to keep. It is not called if the model has no
            features.
        advance_progress: Called with the size of each finished batch.
    """
    for rows, images in dataset.iterate_batches(model.info.batch_size):
        logits, features = model.forward(images)
        reduced_features = reduce_features(features) if reduce_features and features is not None else {}
        yield Outputs(dataset.take(rows).ids, logits, reduced_features)
        if advance_progress:
            advance_progress(len(images))


def predict(
    model: Model,
    dataset: ImageDataset,
    reduce_features: FeatureReducer | None = None,
    advance_progress: ProgressCallback | None = None,
) -> Outputs:
    """Returns the outputs of `model` for all of `dataset`. The arguments are those of `predict_batches`."""
    return Outputs.concatenate(list(predict_batches(model, dataset, reduce_features, advance_progress)))
