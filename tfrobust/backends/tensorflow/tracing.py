"""A uniform way to call a Keras 3 model, a Keras 2 model or a SavedModel on images inside a traced function."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfrobust.backends.inputs import require_one_input
from tfrobust.backends.layout import DeclaredShape
from tfrobust.backends.tensorflow.encoded_inputs import InputEncoding, infer_input_encoding
from tfrobust.backends.tensorflow.private_api import (
    get_build_shapes,
    get_builtin_class_names,
    get_input_structure,
    get_seed_generators,
    get_stateful_attribute,
    list_layers,
)
from tfrobust.core.errors import InputError, format_list
from tfrobust.core.model import InputLayout
from tfrobust.layers import FlipoutLayer

# The node names of the images before and after their cast to the model's input dtype.
FLOAT_INPUT = "tfrobust_float_input"
TYPED_INPUT = "tfrobust_typed_input"


@dataclasses.dataclass(frozen=True)
class ModelInterface:
    """The single input and the outputs of a model.

    Attributes:
        call: Calls the model on one tensor of shape `declared_shape` and type `dtype`.
        declared_shape: The input shape, batch axis first, with None for dynamic axes. None if the rank is unknown.
        dtype: The input dtype.
        input_name: The name of the input.
        output_names: The names of the outputs, if the model declares them.
        layer_names: The names of the layers, as far as they are known.
        encoding: The decoding of the input, if the model takes encoded files.
    """

    call: Callable[[tf.Tensor], Any]
    declared_shape: DeclaredShape | None
    dtype: tf.DType
    input_name: str
    output_names: list[str]
    layer_names: list[str]
    encoding: InputEncoding | None = None

    @property
    def image_shape(self) -> DeclaredShape | None:
        """The declared shape of the decoded images. A scalar string input is a batch of one file."""
        if not self.encoding or self.declared_shape is None:
            return self.declared_shape
        return self.declared_shape[0] if self.declared_shape else 1, None, None, None

    def build_outputs(self, images: tf.Tensor, layout: InputLayout) -> dict[str, tf.Tensor]:
        """Returns the model's outputs by name for float32 `images` `[N,H,W,C]` in the model's pixel range."""
        result = self.call(self._prepare_input(images, layout))
        if isinstance(result, Mapping):
            return dict(result)
        tensors = tf.nest.flatten(result)
        names = self.output_names if len(self.output_names) == len(tensors) else map(str, range(len(tensors)))
        return dict(zip(names, tensors, strict=True))

    def _prepare_input(self, images: tf.Tensor, layout: InputLayout) -> tf.Tensor:
        if self.encoding:
            files = self.encoding.encode(images)
            if self.declared_shape is None:
                return files
            return tf.reshape(files, [length or -1 for length in self.declared_shape])
        images = layout.convert(images, tf)
        if self.dtype == tf.float32:
            return images
        if not (self.dtype.is_integer or self.dtype.is_floating):
            raise InputError(f"The model's input dtype is {self.dtype.name}. Expected an integer or float dtype.")
        images = tf.identity(images, FLOAT_INPUT)
        if self.dtype.is_integer:
            images = tf.round(tf.clip_by_value(images, self.dtype.min, self.dtype.max))
        return tf.identity(tf.cast(images, self.dtype), TYPED_INPUT)


def get_interface(model: Any, signature: str | None = None) -> ModelInterface:
    """Returns the interface of a Keras `model`, or of the `signature` of a loaded SavedModel.

    Raises:
        InputError: If the model is not built, has several inputs, or has no default signature.
    """
    if not list_layers(model):
        return _get_saved_model_interface(model, signature)
    declared_shape: DeclaredShape | None
    if inputs := getattr(model, "inputs", None):
        require_one_input([tensor.name for tensor in inputs])
        declared_shape = (None, *inputs[0].shape[1:])
        dtype = inputs[0].dtype
        input_name = inputs[0].name
    else:
        if not model.built and not model.weights:
            raise InputError("The model has never been built, so it has no weights. Train it or load its weights.")
        shapes = get_build_shapes(model)
        declared_shape = (None, *shapes[0][1:]) if len(shapes) == 1 else None
        dtype = "float32"
        input_name = ""
    structure = get_input_structure(model)

    def call(images: tf.Tensor) -> Any:
        return model(images if structure is None else tf.nest.pack_sequence_as(structure, [images]), training=False)

    # Keras 2 lets AutoGraph convert a layer's tensor-dependent control flow, but only if its caller is converted.
    traceable_call = call if isinstance(model, keras.Layer) else tf.autograph.to_graph(call)
    output_names = list(getattr(model, "output_names", None) or ())
    layer_names = [layer.name for layer in list_layers(model)[1:]]
    return ModelInterface(traceable_call, declared_shape, tf.as_dtype(dtype), input_name, output_names, layer_names)


def _get_saved_model_interface(model: Any, signature: str | None) -> ModelInterface:
    public_names = [name for name in model.signatures if not name.startswith("__")]
    if signature is None and "serving_default" not in public_names and len(public_names) != 1:
        raise InputError(
            f"The SavedModel has no serving_default signature (it has: {format_list(public_names) or 'none'}). "
            "Save it again with model.export, or pass signatures= to tf.saved_model.save."
        )
    signature = signature or ("serving_default" if "serving_default" in public_names else public_names[0])
    function = model.signatures[signature]
    specs = function.structured_input_signature[1]
    require_one_input(list(specs))
    [(key, spec)] = specs.items()
    declared_shape = None if spec.shape.rank is None else tuple(spec.shape)
    paths = [variable.name.split("/") for variable in function.graph.variables]
    layer_names = [path[-2] for path in paths if len(path) > 1]
    encoding = infer_input_encoding(function) if spec.dtype == tf.string else None
    return ModelInterface(
        lambda images: function(**{key: images}), declared_shape, spec.dtype, key, [], layer_names, encoding
    )


def is_dropout(layer: Any) -> bool:
    """Returns whether `layer` is a dropout layer with a nonzero rate."""
    return any(name.endswith("Dropout") for name in get_builtin_class_names(layer)) and bool(getattr(layer, "rate", 0))


@contextlib.contextmanager
def _override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets the attribute `name` of `owner` to `value` within the context, bypassing Keras's attribute tracking."""
    original = {key: attribute for key, attribute in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(original)


@contextlib.contextmanager
def make_stateless(model: Any, *, dropout: bool = False, flipout: bool = False) -> Iterator[None]:
    """Makes `model` stateless within the context, because its seed generators' state cannot be frozen.

    A stateful recurrent layer starts every image from its initial state. No recurrent layer uses cuDNN, whose
    operations have no CPU kernel.

    Args:
        model: A Keras model. A SavedModel is left unchanged.
        dropout: Whether to enable dropout, but no other training behavior.
        flipout: Whether to enable the weight perturbations of Flipout layers.
    """
    with contextlib.ExitStack() as stack:
        for layer in list_layers(model):
            for generator in get_seed_generators(layer):
                stack.enter_context(_override_attribute(generator, "next", lambda ordered=True: tf.constant([0, 0])))
            if attribute := get_stateful_attribute(layer):
                stack.enter_context(_override_attribute(layer, attribute, False))
            if hasattr(layer, "cell") and hasattr(layer, "use_cudnn"):
                stack.enter_context(_override_attribute(layer, "use_cudnn", False))
            if dropout and is_dropout(layer):
                stack.enter_context(
                    _override_attribute(layer, "call", lambda x, call=layer.call, **_: call(x, training=True))
                )
            if flipout and isinstance(layer, FlipoutLayer):
                stack.enter_context(
                    _override_attribute(layer, "call", lambda x, forward=layer.forward, **_: forward(x, noisy=True))
                )
        yield
