import numpy as np
import pytest

from tests.data.samples import IMAGES, encode_image, write_file, write_images
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source

UNIT_IMAGES = np.linspace(0, 1, 32).reshape(2, 4, 4)
IMAGES_12_BIT = np.rint(UNIT_IMAGES * 4095).astype(np.uint16)


def read_dataset(source, data_range=None, **options):
    return open_source(source, data_range, **options).read("unknown")


def write_image_files(root, images, image_format="PNG"):
    for row, image in enumerate(images):
        write_file(root / f"{row}.{image_format.lower()}", encode_image(image, image_format))
    return root


@pytest.mark.parametrize(
    ("images", "fallback", "expected"),
    [
        (UNIT_IMAGES * 2 - 1, (-1, 1), (-1, 1)),
        (UNIT_IMAGES, (-1, 1), (0, 1)),
        (UNIT_IMAGES, (0, 255), (0, 1)),
        (UNIT_IMAGES * 255, (0, 255), (0, 255)),
        (np.uint8(UNIT_IMAGES * 255), (0, 4095), (0, 255)),
        (np.uint16(UNIT_IMAGES * 255), (0, 4095), (0, 255)),
        (IMAGES_12_BIT, (0, 4095), (0, 4095)),
        (IMAGES_12_BIT * 16, (0, 4095), (0, 65535)),
    ],
)
def test_fallback_range_applies_only_to_ambiguous_values(images, fallback, expected):
    dataset = read_dataset(images, fallback_range=fallback)
    assert dataset.data_range == expected
    assert dataset.read()[..., 0] == pytest.approx(UNIT_IMAGES, abs=1 / 255)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (IMAGES_12_BIT, {}, "nearly black"),
        (IMAGES_12_BIT, {"fallback_range": (0, 65535)}, "nearly black"),
        (IMAGES_12_BIT, {"fallback_range": (0, 255)}, "nearly black"),
        (UNIT_IMAGES * 255, {"fallback_range": (-1, 1)}, "outside 0 to 1"),
        (np.uint8(UNIT_IMAGES > 0.5), {}, "binary or nearly black"),
        (UNIT_IMAGES, {"data_range": (0, 255)}, "is 0:255"),
        (UNIT_IMAGES * 3, {"data_range": (-1, 1)}, "outside -1 to 1"),
    ],
)
def test_ambiguous_range_error_names_the_range_flag(images, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read_dataset(images, range_flag="ood_range", **options)
    assert "--ood_range" in caught.value.message


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_12_bit_files(image_format, tmp_path):
    write_image_files(tmp_path, IMAGES_12_BIT, image_format)
    for dataset in (read_dataset(tmp_path, (0, 4095)), read_dataset(tmp_path, fallback_range=(0, 4095))):
        assert dataset.read()[..., 0] == pytest.approx(IMAGES_12_BIT / 4095)
        assert dataset.data_range == (0, 4095)
    assert read_dataset(tmp_path, (0, 65535)).read().max() == pytest.approx(4095 / 65535)
    with pytest.raises(InputError, match="nearly black"):
        read_dataset(tmp_path)
    with pytest.raises(InputError, match=rf"1\.{image_format.lower()} .* outside 0 to 3000"):
        read_dataset(tmp_path, (0, 3000)).read()


def test_8_bit_files_keep_their_range_among_16_bit_files(tmp_path):
    write_file(write_image_files(tmp_path, IMAGES_12_BIT) / "2.png", np.full((4, 4), 255, np.uint8))
    assert read_dataset(tmp_path, (0, 4095)).read().max(axis=(1, 2, 3)) == pytest.approx([15 / 31, 1, 1], abs=1e-3)


def test_specified_range_applies_to_8_bit_and_float_files(tmp_path):
    assert read_dataset(write_image_files(tmp_path / "masks", np.uint8(UNIT_IMAGES > 0.5)), (0, 1)).read().max() == 1
    floats = write_image_files(tmp_path / "floats", np.float32(UNIT_IMAGES * 2 - 1), "TIFF")
    assert read_dataset(floats, (-1, 1)).read()[..., 0] == pytest.approx(UNIT_IMAGES, abs=1e-6)
    with pytest.raises(InputError, match="has 8-bit images"):
        read_dataset(write_images(tmp_path / "photos", images=IMAGES), (-1, 1))
