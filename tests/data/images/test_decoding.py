import io
import struct
import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from tests.data.samples import IMAGES, encode_image, write_file
from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.loading import open_source

PHOTO = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)).resize((61, 47))
)


def test_directory_matches_image_dataset_from_directory(tmp_path):
    photo = Image.fromarray(PHOTO)
    files = {
        "10/a.jpg": photo, "10/b.jpg": photo.convert("L"), "9/c.jpg": photo.convert("CMYK"), "9/d.png": photo,
        "Zebra/e.png": photo.convert("RGBA"), "Zebra/f.png": photo.convert("P"), "ant/g.bmp": photo.resize((9, 30)),
    }  # fmt: skip
    for name, image in files.items():
        image.save(write_file(tmp_path / name, b""), progressive="b" in name)
    for size in ((47, 61), (20, 24)):
        expected = keras.utils.image_dataset_from_directory(tmp_path, image_size=size, shuffle=False, verbose=False)
        dataset = open_source(tmp_path).read("test")
        images, labels = next(iter(expected))
        assert list(dataset.class_names) == expected.class_names
        assert (dataset.labels == labels).numpy().all()
        np.testing.assert_allclose(dataset.with_geometry(Geometry((*size, 3))).read(), images / 255, atol=1e-6)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(image_format, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(PHOTO, image_format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    dataset = open_source(write_file(tmp_path / f"a.{image_format}", content).parent).read("unknown")
    assert dataset.stored_shape == expected.shape
    np.testing.assert_allclose(dataset.read()[0] * 255, expected, atol=8 if image_format == "JPEG" else 1e-3)


def test_color_png_keeps_16_bits(tmp_path):
    pixels = IMAGES[0].astype(np.uint16) * 16 + 5
    write_file(tmp_path / "a.png", tf.io.encode_png(pixels).numpy())
    assert open_source(tmp_path, (0, 4095)).read("unknown").read()[0] == pytest.approx(pixels / 4095)


def test_corrupt_exif_is_ignored(tmp_path):
    write_file(tmp_path / "a.png", encode_image(PHOTO, exif=b"Exif\0\0nonsense"))
    assert open_source(tmp_path).read("unknown").read()[0] == pytest.approx(PHOTO / 255)


def make_oversized_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 10_000, 8, 0, 0, 0, 0)
    return encode_image(IMAGES[0])[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode_image(IMAGES[0])[33:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jpg", encode_image(PHOTO, "JPEG")[:-300], "truncated or corrupt"),
        ("cut.png", encode_image(PHOTO)[:-300], "truncated"),
        ("empty.jpg", b"", "empty, corrupt"),
        ("phone.heic", b"\0\0\0\x18ftypheic", "none of PNG, JPEG"),
        ("huge.png", make_oversized_png(), "over the limit"),
    ],
)
def test_error_names_unreadable_image(name, content, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        open_source(write_file(tmp_path / name, content).parent).read("unknown").read()
