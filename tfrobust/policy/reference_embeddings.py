"""Embeddings of in-distribution images, against which out-of-distribution scores are computed."""

import dataclasses

import numpy as np

from tfrobust.core.outputs import Outputs
from tfrobust.data.dataset import ImageDataset
from tfrobust.metrics import ood
from tfrobust.models.predict import predict
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.policy.decision import predict_labels


@dataclasses.dataclass(frozen=True)
class ReferenceEmbeddings:
    """An `index` of the embeddings of the images with these `ids`, which must not be scored against it."""

    ids: np.ndarray
    index: ood.EmbeddingIndex = dataclasses.field(compare=False)

    def compute_scores(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Returns scores `[N]` by name for `features` `[N,D]`. They are higher for in-distribution inputs."""
        return self.index.compute_scores(features)


def get_max_reference_count(model: PreprocessedModel) -> int:
    """Returns the maximum number of reference images for `model`, which must have features."""
    assert model.info.features
    return ood.get_max_reference_count(model.info.features.width)


def _compute_reference_features(model: PreprocessedModel, dataset: ImageDataset, seed: int) -> Outputs:
    """Returns outputs with a "features" column for a deduplicated sample of `dataset`, sorted by image id."""
    reference = dataset.sample(get_max_reference_count(model), seed).with_geometry(model.geometry)
    reference = reference.take(np.unique(reference.ids, return_index=True)[1])
    return predict(model, reference, lambda features: {"features": features})


def fit_reference(
    model: PreprocessedModel, training: ImageDataset | None, test: ImageDataset, seed: int
) -> ReferenceEmbeddings | None:
    """Returns reference embeddings from `training`, or else from up to half of `test`. None if there are no images."""
    reference = training or test.take(test.draw_indices(min(get_max_reference_count(model), len(test) // 2), seed + 2))
    if not len(reference):
        return None
    outputs = _compute_reference_features(model, reference, seed)
    predicted_labels = predict_labels(model.head, outputs.logits, np)
    return ReferenceEmbeddings(outputs.ids, ood.EmbeddingIndex(outputs.feature_columns["features"], predicted_labels))
