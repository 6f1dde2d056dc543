"""Opens and runs `.tflite` files, float or quantized, with LiteRT."""

from tfrobust.backends.litert.engine import create_interpreter
from tfrobust.backends.litert.graph import import_tflite_schema, serialize_tflite
from tfrobust.backends.litert.opening import open_tflite

__all__ = ["create_interpreter", "import_tflite_schema", "open_tflite", "serialize_tflite"]
