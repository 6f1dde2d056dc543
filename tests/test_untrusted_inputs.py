"""Handling of untrusted dataset files and model names."""

import io
import struct
import zipfile
import zlib

import numpy as np
import pytest

import tfrobust
from tests import kit
from tfrobust.data.loading import open_source
from tfrobust.storage.files import write_csv


def write_oversized_npz(directory):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 28, 28)})
    with zipfile.ZipFile(directory / "data.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    return directory / "data.npz"


def write_oversized_idx(directory):
    (directory / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 2**31, 28, 28))
    return directory


def write_oversized_png(directory):
    chunks = [b"IHDR" + struct.pack(">2I5B", 10_000, 10_000, 8, 0, 0, 0, 0), b"IDAT"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    (directory / "class").mkdir()
    (directory / "class/large.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return directory


def test_pickled_array_is_not_loaded(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([{}, {}]), y=np.arange(2))
    with pytest.raises(tfrobust.InputError, match="pickled"):
        open_source(tmp_path / "data.npz").read("test")


@pytest.mark.parametrize("write_dataset", [write_oversized_npz, write_oversized_idx, write_oversized_png])
def test_header_with_excessive_size_raises(write_dataset, tmp_path):
    with pytest.raises(tfrobust.InputError, match="over the limit"):
        open_source(write_dataset(tmp_path)).read("test")


def test_model_name_is_escaped_in_html_and_terminal_output(keras_model_path, tmp_path):
    name = "<script>alert(1)</script> $\\nope{$ [bold]x[/] \x1b[31m {{ 7*7 }}"
    models = {name: keras_model_path, "_b": keras_model_path}
    report = tfrobust.check(models, kit.load_digits(), tmp_path, input_range=(0, 1), **kit.FAST_CHECK_OPTIONS)
    html = (tmp_path / "report.html").read_text()
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    assert "{{ 7*7 }}" in html
    assert "\x1b" not in str(report) + html
    assert "[bold]x[/]" in str(report)


def test_formula_is_escaped_in_csv(tmp_path):
    write_csv(tmp_path / "table.csv", [{"name": "=1+1", "value": -1.5}])
    assert (tmp_path / "table.csv").read_text() == "name,value\n'=1+1,-1.5\n"
