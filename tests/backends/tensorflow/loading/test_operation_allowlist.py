import re

import pytest

from tfrobust import InputError
from tfrobust.backends.tensorflow.loading import operation_allowlist
from tfrobust.backends.tensorflow.private_api import get_op_definition, print_mlir


def test_no_allowed_op_takes_a_path_or_calls_python():
    definitions = [definition for definition in map(get_op_definition, operation_allowlist.ALLOWED_OPS) if definition]
    assert len(definitions) > 0.98 * len(operation_allowlist.ALLOWED_OPS)  # A few are newer than the oldest TensorFlow.
    io_pattern = re.compile("(?<!is_)file|(?<!top_)path|prefix|url|^token$|address|descriptor|memory_region")
    arguments = [
        (definition.name, argument.name)
        for definition in definitions
        for argument in (*definition.input_arg, *definition.attr)
    ]
    assert [(operation, name) for operation, name in arguments if io_pattern.search(name)] == []


@pytest.mark.parametrize(
    "name",
    ["Abort", "GenerateVocabRemapping", "DecodeProtoV2", "ImmutableConst", "CacheDataset", "XlaCustomCall", "New"],
)
def test_unlisted_op_is_rejected(name):
    with pytest.raises(InputError, match=f"the operation {name},"):
        operation_allowlist.require_allowed_ops({"Relu", name})


def create_program(target):
    return (
        f'func.func @main(%x: tensor<f32>) -> tensor<f32> {{ %y = "stablehlo.custom_call"(%x) '
        f'{{call_target_name = "{target}"}} : (tensor<f32>) -> tensor<f32> \n return %y : tensor<f32> }}'
    )


def serialize_portable(text):
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    return stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version())


def test_stablehlo_custom_calls_must_be_allowed():
    operation_allowlist.require_allowed_custom_calls(print_mlir(serialize_portable(create_program("shape_assertion"))))
    with pytest.raises(InputError, match="an XLA call of elsewhere"):
        operation_allowlist.require_allowed_custom_calls(print_mlir(serialize_portable(create_program("elsewhere"))))
    with pytest.raises(InputError, match="cannot be identified"):
        operation_allowlist.require_allowed_custom_calls(print_mlir(create_program("elsewhere").encode()))
