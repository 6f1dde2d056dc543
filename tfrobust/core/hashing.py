"""Deterministic digests of plain values, for use as cache keys."""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterator, Mapping

import numpy as np


@dataclasses.dataclass(frozen=True)
class DigestRecord:
    """A value whose digest depends on an explicit `tag` and `fields`, and on no class or attribute name."""

    tag: str
    fields: Mapping[str, object] | None = None


def _serialize(value: object) -> Iterator[bytes]:
    """Yields the byte strings that identify `value`."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"array {value.dtype} {value.shape}".encode()
        yield np.ascontiguousarray(value).tobytes()
    elif isinstance(value, DigestRecord):
        yield value.tag.encode()
        yield from () if value.fields is None else _serialize(value.fields)
    elif dataclasses.is_dataclass(value):
        yield type(value).__qualname__.encode()
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        yield from _serialize({name: getattr(value, name) for name in names})
    elif isinstance(value, Mapping):
        yield from _serialize(list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        yield f"sequence {len(value)}".encode()
        for item in value:
            yield from _serialize(item)
    elif value is None or isinstance(value, str | bytes | int | float | np.generic):
        yield ascii(value).encode()
    elif inspect.isfunction(value) and "<" not in value.__qualname__:
        yield f"{value.__module__}.{value.__qualname__}".encode()
    else:
        raise TypeError(f"A value of type {type(value).__name__} has no deterministic digest.")


def compute_digest(*values: object) -> str:
    """Returns a hexadecimal digest of `values` that is the same in every process.

    The digest of a dataclass or a function includes its name, so a rename invalidates cached results. A digest that
    must survive a rename, such as that of a checkpoint's base model, uses a `DigestRecord`.

    >>> compute_digest(1, (2, 3)) == compute_digest(1, [2, 3]) != compute_digest((1, 2), 3)
    True

    Args:
        *values: Numbers, strings, arrays, module-level functions, and sequences, mappings and dataclasses of those.
            A dataclass field with `compare=False` is ignored.

    Raises:
        TypeError: A value has another type.
    """
    digest = hashlib.sha256()
    for chunk in _serialize(values):
        digest.update(chunk)
        digest.update(b"\0")
    return digest.hexdigest()[:32]
