import gzip
import tracemalloc

import numpy as np
import pytest

import tfrobust
from tests.data.samples import write_file
from tfrobust.core.errors import InputError
from tfrobust.data.tables import csv_files

ROWS = "label,pixels\n" + "1,1 2 3 4\n" * 100


@pytest.mark.parametrize("last_line", ["1," + "1 " * 2**21, "," * 2**22], ids=["cell", "separators"])
def test_line_limit_applies_to_every_line(tmp_path, last_line):
    with pytest.raises(InputError, match=r"Line 102 .* over 4,194,304 characters"):
        tfrobust.load_data(write_file(tmp_path / "table.csv", ROWS + last_line))


@pytest.mark.parametrize(("limit", "message"), [("MAX_TABLE_BYTES", "limit for a table"), ("MAX_FILES", "rows")])
def test_limits_apply_to_decompressed_text(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(csv_files, limit, 1000)
    with pytest.raises(InputError, match=message):
        tfrobust.load_data(write_file(tmp_path / "table.csv.gz", gzip.compress((ROWS + "\n" * 5000).encode())))


@pytest.mark.parametrize(
    ("line", "message"), [("1,1 2 3", "has 3 pixel values"), ("1,1 2 x 4", "not a number"), ("1,", "has 0 pixel")]
)
def test_invalid_pixel_cell_names_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=f"Line 102 .*{message}"):
        tfrobust.load_data(write_file(tmp_path / "table.csv", ROWS + line))


def test_pixel_cells_need_memory_proportional_to_the_images(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (224, 224))  # Its cell exceeds the csv module's default limit.
    path = write_file(tmp_path / "table.csv", "label,pixels\n" + f"1,{' '.join(map(str, image.ravel()))}\n" * 20)
    tracemalloc.start()
    images, _ = tfrobust.load_data(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(images[-1, ..., 0], image / 255, atol=1e-6)
    assert peak_bytes < 8 * images.nbytes
