"""Concatenates TFLite models at the flatbuffer level, without changing what either computes.

Each model must have one signature, and the added model must have no control flow.
"""

from tfrobust.backends.litert import import_tflite_schema, serialize_tflite


class _UnpackedModel:
    """A model in the flatbuffer object API, with its signature and that signature's subgraph."""

    def __init__(self, content: bytes) -> None:
        self.model = import_tflite_schema().ModelT.InitFromPackedBuf(content)
        [self.signature] = self.model.signatureDefs
        self.graph = self.model.subgraphs[self.signature.subgraphIndex]

    def merge_tensors(self, other: "_UnpackedModel", shared_indices: dict[int, int], prefix: bytes) -> None:
        """Appends the tensors of `other`, and reindexes its operators and signature to refer to them.

        Args:
            other: The model to merge. It is modified.
            shared_indices: Maps tensors of `other` to existing tensors of this model, which replace them.
            prefix: Prepended to the names of the appended tensors.
        """
        new_indices = {-1: -1} | shared_indices  # −1 is an absent input.
        for index, tensor in enumerate(other.graph.tensors):
            if index not in new_indices:
                new_indices[index] = len(self.graph.tensors)
                tensor.name = prefix + tensor.name
                tensor.buffer = tensor.buffer + len(self.model.buffers)
                self.graph.tensors.append(tensor)
        for operator in other.graph.operators:
            operator.opcodeIndex += len(self.model.operatorCodes)
            operator.inputs = [new_indices[index] for index in operator.inputs]
            operator.outputs = [new_indices[index] for index in operator.outputs]
        for tensor_map in (*other.signature.inputs, *other.signature.outputs):
            tensor_map.tensorIndex = new_indices[tensor_map.tensorIndex]
        self.model.operatorCodes += other.model.operatorCodes
        self.model.buffers += other.model.buffers

    def serialize(self) -> bytes:
        """Returns the file's bytes, with the subgraph's inputs and outputs set from the signature."""
        self.graph.inputs = [tensor_map.tensorIndex for tensor_map in self.signature.inputs]
        self.graph.outputs = [tensor_map.tensorIndex for tensor_map in self.signature.outputs]
        self.model.metadata = None  # It describes only one of the merged models, such as its min_runtime_version.
        return bytes(serialize_tflite(self.model))


def prepend_model(prefix_content: bytes, content: bytes) -> bytes:
    """Returns a model that feeds the single output of `prefix_content` to the single input of `content`."""
    main_model = _UnpackedModel(content)
    prefix_model = _UnpackedModel(prefix_content)
    [prefix_output] = prefix_model.signature.outputs
    [main_input] = main_model.signature.inputs
    main_model.merge_tensors(prefix_model, {prefix_output.tensorIndex: main_input.tensorIndex}, b"before/")
    main_model.graph.operators = prefix_model.graph.operators + main_model.graph.operators
    main_model.signature.inputs = prefix_model.signature.inputs
    return main_model.serialize()


def append_model(content: bytes, suffix_content: bytes) -> bytes:
    """Returns a model with the outputs of both `content` and `suffix_content`.

    Each input of `suffix_content` is bound to the input or output of `content` that has the same name.
    """
    main_model = _UnpackedModel(content)
    suffix_model = _UnpackedModel(suffix_content)
    indices_by_name = {
        tensor_map.name: tensor_map.tensorIndex
        for tensor_map in (*main_model.signature.inputs, *main_model.signature.outputs)
    }
    main_model.merge_tensors(
        suffix_model,
        {tensor_map.tensorIndex: indices_by_name[tensor_map.name] for tensor_map in suffix_model.signature.inputs},
        b"after/",
    )
    main_model.graph.operators += suffix_model.graph.operators
    main_model.signature.outputs += suffix_model.signature.outputs
    return main_model.serialize()
