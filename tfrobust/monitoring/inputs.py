"""Reads the images to monitor, with any labels that their source has."""

import dataclasses
from typing import Any

from tfrobust.config.monitor import MonitorConfig
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.parsers import Bounds
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source
from tfrobust.data.source import Source


@dataclasses.dataclass(frozen=True, eq=False)
class MonitorInputs:
    """The images to monitor and their source. An image has the label -1 where the source gives no valid one."""

    dataset: ImageDataset
    source: Source

    @property
    def has_paths(self) -> bool:
        """Whether the images are the files of a directory, so that their paths may give labels."""
        split = self.source.splits.get("")
        return split is not None and not split.is_table and isinstance(self.dataset.take(slice(1)).names[0], str)

    @property
    def notes(self) -> list[str]:
        """Sentences on how the source was read."""
        if "" in self.source.splits:
            return self.source.notes
        return [f"{self.source.name} has splits, of which one is read: test, or else validation.", *self.source.notes]


def read_inputs(dataset: Any, config: MonitorConfig, record: ExportRecord) -> MonitorInputs:
    """Returns every image of `dataset`, or of its test split if it has splits, or the subset that `--limit` draws.

    Integer pixels whose type can hold the pixel range in `record`, such as 12 bits stored in 16, are read with that
    range, as the export itself reads them.
    """

    def read_with_range(data_range: Bounds | None) -> MonitorInputs:
        source = open_source(
            dataset,
            data_range,
            labeled=config.labels,
            label_column=config.label_column,
            class_names=record.class_names,
            is_traffic=True,
            fallback_range=record.data_range,
            keep_decoded=False,
        )
        return MonitorInputs(source.read("unknown"), source)

    inputs = read_with_range(config.data_range)
    images = inputs.dataset
    export_range = record.data_range
    is_range_inferred = not config.data_range and images.stored_range is None and images.data_range != export_range
    if is_range_inferred and export_range and export_range[1] <= images.data_range[1] + 1:
        inputs = read_with_range(export_range)
    if not config.limit:
        return inputs
    # Stratifying by label would overrepresent small classes.
    indices = dataclasses.replace(inputs.dataset, labels=None).choose_indices(config.limit, config.seed)
    return dataclasses.replace(inputs, dataset=inputs.dataset.take(indices))
