"""`ClassResolver`: maps the class names in metric keys to each model's output indices."""

import functools
from collections.abc import Mapping, Sequence

from tfrobust.data.class_names import normalize_class_name
from tfrobust.evaluation.catalog import make_class_key, split_key
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.metrics.validity import get_class_name


class ClassResolver:
    """Resolves class names for the `models`, by name, of a run on data with the class names `label_names`."""

    def __init__(self, models: Mapping[str, ModelResult], label_names: Sequence[str]) -> None:
        self._models = models
        self._label_names = label_names
        self._normalize = functools.cache(normalize_class_name)

    def find_index(self, model_name: str, class_name: str) -> int:
        """Returns the output index for `class_name`: a name in the data or in the model, or a number. -1 if none."""
        model = self._models[model_name]
        output_indices = range(model.info.class_count)
        for names, indices in (
            (self._label_names, model.label_to_class),
            (model.class_names, output_indices),
            (map(str, output_indices), output_indices),
        ):
            names = list(names)[: len(indices)]
            if class_name in names:
                return int(indices[names.index(class_name)])
            if self._normalize(class_name) in (normalized_names := list(map(self._normalize, names))):
                return int(indices[normalized_names.index(self._normalize(class_name))])
        return -1

    def get_name(self, model_name: str, class_index: int) -> str:
        """Returns the name of the model's output `class_index`, spelled as in the data if the data has that class."""
        model = self._models[model_name]
        labels = model.label_to_class[: len(self._label_names)].tolist()
        if class_index in labels:
            return self._label_names[labels.index(class_index)]
        return get_class_name(model.class_names, class_index)

    def canonicalize_key(self, key: str) -> str:
        """Returns `key` with its class spelled as `get_name` does, if all models that have the class agree on it."""
        class_name, metric_name = split_key(key)
        if class_name is None:
            return key
        indices = {name: self.find_index(name, class_name) for name in self._models}
        spellings = {self.get_name(name, index) for name, index in indices.items() if index >= 0}
        return make_class_key(spellings.pop(), metric_name) if len(spellings) == 1 else key
