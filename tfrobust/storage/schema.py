"""Declarative schemas, which decouple the keys of a stored format from the attribute names of its type."""

import base64
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.preprocessing import Preprocessing


class Codec(NamedTuple):
    """A pair of functions that convert a value to JSON data and back. Neither is called with None."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


IDENTITY = Codec(lambda value: value, lambda value: value)
TUPLE = Codec(list, tuple)
UINT64_ARRAY = Codec(
    lambda array: base64.b64encode(array.astype("<u8").tobytes()).decode(),
    lambda text: np.frombuffer(base64.b64decode(text), "<u8"),
)


class Field(NamedTuple):
    """One row of a `Schema`.

    Attributes:
        key: The stored key. It is part of the file format, so changing it requires a migration.
        attribute: The attribute that holds the value in memory, or its key if the record is a mapping.
        codec: Converts the value. A `Schema` is the codec of a nested record.
    """

    key: str
    attribute: str
    codec: "Codec | Schema[Any]" = IDENTITY


@dataclasses.dataclass(frozen=True)
class Schema[Record]:
    """Converts a record to a JSON object and back.

    >>> schema = Schema(Preprocessing, [Field("pixel_range", "range", TUPLE)])
    >>> schema.encode(Preprocessing(range=(0, 255)))
    {'pixel_range': [0, 255]}
    >>> schema.decode({"pixel_range": [0, 255]}).range
    (0, 255)

    Attributes:
        record_type: Constructs a record from one keyword argument for each attribute.
        fields: The stored fields, in the order in which they are written.
    """

    record_type: Callable[..., Record]
    fields: Sequence[Field]

    def encode(self, record: Record) -> dict[str, Any]:
        """Returns the JSON object that stores `record`."""
        content = {}
        for key, attribute, codec in self.fields:
            value = record[attribute] if isinstance(record, Mapping) else getattr(record, attribute)
            content[key] = None if value is None else codec.encode(value)
        return content

    def decode(self, content: Mapping[str, Any]) -> Record:
        """Returns the record that `content` stores. An absent key leaves its attribute at the default.

        Raises:
            ValueError: `content` has a key that is not in the schema.
            TypeError: `content` lacks the key of an attribute that has no default.
        """
        if unknown_keys := content.keys() - {field.key for field in self.fields}:
            raise ValueError(f"Unexpected keys: {', '.join(sorted(unknown_keys))}.")
        attributes = {
            attribute: None if content[key] is None else codec.decode(content[key])
            for key, attribute, codec in self.fields
            if key in content
        }
        return self.record_type(**attributes)


def make_list_codec(schema: Schema[Any]) -> Codec:
    """Returns the codec of a list whose items follow `schema`."""
    return Codec(lambda items: list(map(schema.encode, items)), lambda items: list(map(schema.decode, items)))


def make_dict_codec(codec: Codec | Schema[Any]) -> Codec:
    """Returns the codec of a dictionary whose values follow `codec`."""
    return Codec(
        lambda items: {key: codec.encode(value) for key, value in items.items()},
        lambda items: {key: codec.decode(value) for key, value in items.items()},
    )


# Training records and export records both embed it.
PREPROCESSING_SCHEMA = Schema(
    Preprocessing,
    [
        Field("size", "size", TUPLE),
        Field("resize", "resize"),
        Field("fit", "fit"),
        Field("range", "range", TUPLE),
        Field("mean", "mean", TUPLE),
        Field("std", "std", TUPLE),
        Field("channel_order", "channel_order"),
        Field("data_format", "data_format"),
    ],
)
