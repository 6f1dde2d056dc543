"""`LiteRTEngine`: runs a `.tflite` file in the LiteRT interpreter."""

import dataclasses
import functools
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.backends.forward_only_model import import_optional_module
from tfrobust.backends.inputs import cast_with_saturation
from tfrobust.backends.litert.graph import MODEL_DESCRIPTION, RESET_SIGNATURE, add_reset_signature, import_tflite_schema
from tfrobust.backends.output_scores import SCORES
from tfrobust.backends.spooled_bytes import SpooledBytes
from tfrobust.backends.tensorflow.tf_logging import buffer_stderr
from tfrobust.core.errors import as_input_error
from tfrobust.core.model import InputLayout

_MAX_THREAD_COUNT = 4
_MIN_THREADED_INPUT_SIZE = 64 * 64 * 3  # Below this, waking a thread takes longer than the work that it would do.


def create_interpreter(content: bytes, thread_count: int = 1) -> Any:
    """Returns a LiteRT interpreter for `content`, the bytes of a `.tflite` file."""
    module = import_optional_module("ai_edge_litert.interpreter", "litert", MODEL_DESCRIPTION)
    with as_input_error("The .tflite file is truncated or corrupt", "Copy or download it again."):
        return module.Interpreter(model_content=content, num_threads=thread_count)


@dataclasses.dataclass(eq=False)
class LiteRTEngine:
    """Runs the first subgraph at the batch size that it was converted for, as on a device.

    Every call starts from the model's initial state.

    Attributes:
        content: The file's bytes, as its only block.
        layout: The input's shape and batch size.
        output_indices: Index of the tensor to return for each output key.
        should_quantize: Whether images hold real values, which the input's scale and zero point must convert.
    """

    content: SpooledBytes
    layout: InputLayout
    output_indices: Mapping[str, int]
    should_quantize: bool

    @functools.cached_property
    def _interpreter_and_lock(self) -> tuple[Any, threading.Lock]:
        content = bytearray(self.content[0])
        graph_outputs = import_tflite_schema().Model.GetRootAs(content).Subgraphs(0).OutputsAsNumpy()
        if self.output_indices[SCORES] not in graph_outputs:  # LiteRT reuses the memory of every other tensor.
            graph_outputs[0] = self.output_indices[SCORES]
        content = add_reset_signature(content)
        is_threaded = np.prod(self.layout.dimensions) >= _MIN_THREADED_INPUT_SIZE
        thread_count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT) if is_threaded else 1
        interpreter = create_interpreter(bytes(content), thread_count)
        interpreter.resize_tensor_input(
            interpreter.get_input_details()[0]["index"], [self.layout.fixed_batch_size, *self.layout.dimensions]
        )
        with buffer_stderr():
            interpreter.allocate_tensors()
        return interpreter, threading.Lock()

    @functools.cached_property
    def _tensor_details(self) -> tuple[dict[str, Any], dict[int, tuple[float, int]]]:
        """The input's details, and each output's scale and zero point by tensor index."""
        interpreter = self._interpreter_and_lock[0]
        quantization = {details["index"]: details["quantization"] for details in interpreter.get_output_details()}
        return interpreter.get_input_details()[0], quantization

    def run(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the dequantized outputs for one batch of `images`."""
        interpreter, lock = self._interpreter_and_lock
        input_details, output_quantization = self._tensor_details
        scale, zero_point = input_details["quantization"]
        with lock:
            interpreter.reset_all_variables()
            if RESET_SIGNATURE in interpreter.get_signature_list():
                interpreter.get_signature_runner(RESET_SIGNATURE)()
            values = images / scale + zero_point if scale and self.should_quantize else images
            interpreter.set_tensor(input_details["index"], cast_with_saturation(values, input_details["dtype"]))
            interpreter.invoke()
            return {
                key: _dequantize(interpreter.get_tensor(index), *output_quantization[index])
                for key, index in self.output_indices.items()
            }

    def release(self) -> None:
        """Frees the interpreter, which the next `run` creates again."""
        vars(self).pop("_interpreter_and_lock", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_interpreter_and_lock"}


def _dequantize(values: np.ndarray, scale: float, zero_point: int) -> np.ndarray:
    return (values.astype(np.float32) - zero_point) * np.float32(scale) if scale else values
