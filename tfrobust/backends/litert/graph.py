"""Inspects and edits the flatbuffer of a `.tflite` file."""

from typing import Any

import flatbuffers

from tfrobust.backends.forward_only_model import import_optional_module

MODEL_DESCRIPTION = "a .tflite file"
RESET_SIGNATURE = "tfrobust_reset"


def import_tflite_schema() -> Any:
    """Returns LiteRT's flatbuffer classes, or raises `InputError` saying how to install LiteRT."""
    return import_optional_module("ai_edge_litert.schema_py_generated", "litert", MODEL_DESCRIPTION)


def serialize_tflite(model: Any) -> bytearray:
    """Returns the bytes of a `.tflite` file for `model`, a `ModelT` of the flatbuffer object API."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return builder.Output()


def list_operators(model: Any, graph_index: int) -> list[tuple[int, Any]]:
    """Returns the built-in code and the flatbuffer table of each operator in a subgraph."""
    graph = model.Subgraphs(graph_index)
    operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]
    codes = [model.OperatorCodes(operator.OpcodeIndex()) for operator in operators]
    return [
        (max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), operator)
        for code, operator in zip(codes, operators, strict=True)
    ]


def add_reset_signature(content: bytearray) -> bytearray:
    """Exposes the initializing subgraph of a model that updates its variables. LiteRT itself runs it only once."""
    schema = import_tflite_schema()
    packed_model = schema.Model.GetRootAs(content)
    graph_codes = [
        [code for code, _ in list_operators(packed_model, index)] for index in range(packed_model.SubgraphsLength())
    ]
    codes = graph_codes[0]
    # The initializing subgraph assigns every variable, so only a second assigning subgraph changes any.
    if (
        schema.BuiltinOperator.CALL_ONCE not in codes
        or sum(schema.BuiltinOperator.ASSIGN_VARIABLE in subgraph_codes for subgraph_codes in graph_codes) < 2
    ):
        return content
    model = schema.ModelT.InitFromPackedBuf(content)
    signature = schema.SignatureDefT()
    signature.signatureKey = RESET_SIGNATURE
    signature.inputs = signature.outputs = []
    initialization = model.subgraphs[0].operators[codes.index(schema.BuiltinOperator.CALL_ONCE)]
    signature.subgraphIndex = initialization.builtinOptions.initSubgraphIndex
    model.signatureDefs = [*(model.signatureDefs or ()), signature]
    return serialize_tflite(model)


def is_dynamically_quantized(model: Any) -> bool:
    """Returns whether `model` has an operator with integer weights that quantizes float activations at run time."""
    types = import_tflite_schema().TensorType
    for graph_index in range(model.SubgraphsLength()):
        graph = model.Subgraphs(graph_index)
        for _, operator in list_operators(model, graph_index):
            indices = map(operator.Inputs, range(operator.InputsLength()))
            input_types = {graph.Tensors(index).Type() for index in indices if index >= 0}
            if types.FLOAT32 in input_types and input_types & {types.INT4, types.INT8, types.UINT8}:
                return True
    return False
