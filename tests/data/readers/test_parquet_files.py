import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples, encode_image
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source
from tfrobust.data.readers import parquet_files

ENCODED_IMAGES = [encode_image(image) for image in IMAGES]


def write_shard(path, rows, labels=LABELS, names=("z", "b", "a")):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"img": [{"bytes": ENCODED_IMAGES[row], "path": None} for row in rows], "label": labels[rows]})
    features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def test_hugging_face_shards_keep_class_order(tmp_path):
    write_shard(tmp_path / "d/data/validation-00000-of-00002-0a1b2c3d4e.parquet", [0, 1, 2, 3, 4])
    write_shard(tmp_path / "d/data/validation-00001-of-00002-ffee00aa11.parquet", list(range(5, 12)))
    write_shard(tmp_path / "d/data/train-00000-of-00001.parquet", [0])
    write_shard(tmp_path / "d/data/test-00000-of-00001.parquet", [0], np.full(12, -1))
    dataset = assert_samples(tmp_path / "d", names="zba")
    assert dataset.names == list(range(12))
    assert not dataset.has_directory_labels
    assert_samples(shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d"), names="zba")
    assert "several shards" in open_source(next(tmp_path.glob("d/data/valid*"))).notes[0]


def test_binary_column_with_text_labels_and_split_column(tmp_path):
    columns = {
        "content": ENCODED_IMAGES + ENCODED_IMAGES[:2],
        "class": [CLASS_NAMES[label] for label in LABELS] + ["cat"] * 2,
    }
    pq.write_table(pa.table(columns | {"split": ["test"] * 12 + ["train"] * 2}), tmp_path / "d.parquet")
    assert_samples(tmp_path / "d.parquet")
    assert open_source(tmp_path / "d.parquet").read("train").names == [12, 13]


def test_invalid_or_oversized_table_raises(tmp_path, monkeypatch):
    pq.write_table(pa.table({"text": ["a"], "label": [0]}), tmp_path / "text.parquet")
    pq.write_table(pa.table({"image": [ENCODED_IMAGES[0], None], "label": [0, 1]}), tmp_path / "hole.parquet")
    with pytest.raises(InputError, match="0 columns of encoded images, among: text, label"):
        open_source(tmp_path / "text.parquet")
    with pytest.raises(InputError, match=r"image 1 in .*hole\.parquet"):
        open_source(tmp_path / "hole.parquet").read("test").read()
    monkeypatch.setattr(parquet_files, "MAX_PARQUET_BYTES", 10)
    with pytest.raises(InputError, match="The limits are"):
        open_source(tmp_path / "hole.parquet")
