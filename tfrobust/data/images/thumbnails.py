"""Base64 PNG thumbnails for reports."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 112  # The maximum side length of an input image in a report's gallery.
_PNG_SIGNATURE = "iVBORw0KGgoAAAANSUhEU"  # The base64 prefix of every PNG file.


def to_thumbnail(image: np.ndarray, max_side_length: int = 64) -> str:
    """Encodes `image` `[H,W,C]`, from 0 to 1, as a base64 PNG whose sides are at most `max_side_length` pixels."""
    pixels = np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
    pil_image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    file = io.BytesIO()
    width, height = (max(1, min(length, length * max_side_length // max(pil_image.size))) for length in pil_image.size)
    pil_image.resize((width, height)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def from_thumbnail(thumbnail: str) -> np.ndarray:
    """Decodes `thumbnail` to uint8 `[H,W,3]`."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(thumbnail)), formats=["PNG"]).convert("RGB"))


def remove_thumbnails(content: Any) -> Any:
    """Returns a copy of the JSON value `content` with each thumbnail replaced by None.

    >>> remove_thumbnails({"strip": [to_thumbnail(np.zeros((2, 2, 1)))], "label": "cat"})
    {'strip': [None], 'label': 'cat'}
    """
    if isinstance(content, dict):
        return {key: remove_thumbnails(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [remove_thumbnails(value) for value in content]
    return None if isinstance(content, str) and content.startswith(_PNG_SIGNATURE) else content
