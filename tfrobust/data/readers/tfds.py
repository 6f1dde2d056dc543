"""Reading of datasets by their tensorflow-datasets name."""

import dataclasses
import urllib.error
import urllib.request
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.core.runtime.disk_array_list import DiskArrayList
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.labels import with_class_names
from tfrobust.data.naming import parse_split_name
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.encoded_images import from_encoded_images
from tfrobust.data.readers.streams import from_batches
from tfrobust.data.source import Split
from tfrobust.data.stores.image_files import InMemoryFiles

_PROTOBUF_HINT = "If the error names protobuf, as in Colab, run `pip install 'tensorflow-metadata<1.18'` and restart."
_OFFLINE_HINT = "Without a network, pass a directory of IDX files, an .npz file or a directory of class directories."


def _prepare_builder(name: str) -> Any:
    """Returns the builder of the dataset `name`, downloading its files if they are not in TFDS_DATA_DIR."""
    with as_input_error("tensorflow-datasets cannot be imported", f"{_PROTOBUF_HINT} {_OFFLINE_HINT}"):
        import tensorflow_datasets.public_api as tfds  # The package itself only logs a failure to import.

    # Otherwise each use asks Google Cloud Storage for metadata, which takes minutes to fail without a network.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        builder = tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError, TypeError) as error:
        raise InputError(
            f"{name} is not a file, a directory or a tensorflow-datasets name. Check the spelling, or try sample:mnist."
        ) from error
    if not builder.is_prepared():
        with as_input_error(f"Cannot download {name}", _OFFLINE_HINT):
            _require_reachable(builder)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _require_reachable(builder: Any) -> None:
    """Raises within seconds if the host of `builder` is down. The downloader would retry for minutes."""
    for url in list(builder.url_infos or ())[:1]:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=10).close()
        except urllib.error.HTTPError as error:
            if error.code >= 500:
                raise
        except TimeoutError as error:
            raise OSError(f"{url} does not respond") from error


def open_tfds_splits(options: ReadOptions) -> dict[str, Split]:
    """Returns the splits of the dataset `options.name`."""
    builder = _prepare_builder(options.name)
    import tensorflow_datasets as tfds

    features = builder.info.features
    image_key, label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    if not isinstance(image_key, str) or image_key not in features:
        raise InputError(f"{options.name} is not an image dataset. Its features are: {format_list(features.keys())}.")
    has_labels = isinstance(label_key, str) and label_key in features
    names = (
        features[label_key].names if has_labels and isinstance(features[label_key], tfds.features.ClassLabel) else None
    )
    has_fixed_size = None not in features[image_key].shape

    def load_pairs(split: str) -> Any:
        tf_dataset = builder.as_dataset(
            split=split,
            decoders=None if has_fixed_size else {image_key: tfds.decode.SkipDecoding()},
            read_config=tfds.ReadConfig(try_autocache=False, skip_prefetch=True, override_buffer_size=2**18),
        )
        return tf_dataset.map(lambda row: (row[image_key], -1 if names is None else row[label_key]))

    @cache
    def get_class_names(split: str) -> tuple[()] | None:
        """Returns None if the labels of `split` are withheld, which TFDS marks with -1."""
        return () if options.is_labeled and int(next(iter(load_pairs(split)))[1]) >= 0 else None

    def read(split: str, max_count: int | None) -> ImageDataset:
        split_options = dataclasses.replace(options, is_labeled=get_class_names(split) is not None)
        tf_dataset = load_pairs(split).take(max_count or -1)
        if has_fixed_size:
            dataset = from_batches(tf_dataset.batch(256).as_numpy_iterator(), split_options, None)
        else:
            dataset = _from_encoded_pairs(tf_dataset.as_numpy_iterator(), split_options)
        return with_class_names(dataset, names) if split_options.is_labeled else dataset

    # Of several splits for one purpose, such as "test" and "test_hard", the one with the shortest name is used.
    return {
        parse_split_name(name) or name: Split(
            partial(read, name), partial(get_class_names, name), name, is_streamed=True
        )
        for name in sorted(builder.info.splits, key=len, reverse=True)
    }


def _from_encoded_pairs(pairs: Iterable[tuple[bytes, int]], options: ReadOptions) -> ImageDataset:
    """Returns a dataset of `pairs` of encoded images of varying size and labels, spooled to a temporary file."""
    contents = DiskArrayList()
    labels = []
    for encoded, label in pairs:
        contents.append(np.frombuffer(encoded, np.uint8))
        labels.append(label)
    return from_encoded_images(InMemoryFiles(options.name, contents), labels, options)
