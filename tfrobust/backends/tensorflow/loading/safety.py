"""Safety checks for untrusted model files: size limits, external references, and the error for unsafe content."""

import zipfile
from typing import Any

import h5py

from tfrobust.core.errors import InputError

MAX_MODEL_BYTES = 8 * 2**30
MAX_CONFIG_BYTES = 64 * 2**20


def create_unsafe_content_error(description: str) -> InputError:
    """Returns the error for content that is loaded only with `--trust_model`. `description` names the content."""
    return InputError(
        f"The model contains {description}, which could execute code or access files on this machine. "
        "If you trust its source, pass --trust_model."
    )


def require_size(subject: str, size: int, limit: int = MAX_MODEL_BYTES) -> None:
    """Raises `InputError` about `subject` if `size` exceeds `limit`, both in bytes."""
    if size > limit:
        raise InputError(f"{subject} has a declared size of {size:,} bytes, over the limit of {limit:,}.")


def require_archive_size(archive: zipfile.ZipFile) -> None:
    """Raises `InputError` if the uncompressed size of `archive`, or of a JSON member, exceeds its limit."""
    require_size("The archive", sum(member.file_size for member in archive.infolist()))
    for member in archive.infolist():
        if member.filename.endswith(".json"):
            require_size(member.filename, member.file_size, MAX_CONFIG_BYTES)


def require_safe_weights(file: h5py.File, *, trusted: bool) -> None:
    """Validates an HDF5 `file`, which can link to other files and declare any size for data that it does not contain.

    Raises:
        InputError: If `file` exceeds the size limit, or refers to another file and is not `trusted`.
    """
    total_bytes = 0

    def visit(name: str, link: Any) -> str | None:
        nonlocal total_bytes
        item = file[name] if isinstance(link, h5py.HardLink) else None
        if isinstance(item, h5py.Dataset):
            total_bytes += item.nbytes
        is_external = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_external or isinstance(link, h5py.ExternalLink) else None

    if file.visititems_links(visit) and not trusted:
        raise create_unsafe_content_error("weights that are stored in other files")
    require_size("The weights file", total_bytes)
