"""The allowlist of classes and functions that a Keras file may refer to.

It is built from modules that are already imported or are named here. No name from a model file is ever imported.
"""

# ruff: noqa: SIM905

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrobust.core.errors import InputError, summarize_error

# These take Python code, another model or the path of a file from their config. Their subclasses are denied too.
DENIED_CLASSES = frozenset(
    """Lambda DistributionLambda TFSMLayer ReloadedLayer KerasLayer TorchModuleWrapper JaxLayer FlaxLayer IndexLookup
    StringLookup IntegerLookup DynamicLookup DynamicEmbedding TextVectorization FeatureSpace DenseFeatures
    SequenceFeatures ClassMethod InstanceMethod InstanceProperty""".split()
)
# Public modules of Keras 3 or tf_keras. Every class in them is allowed, except the denied ones.
_CLASS_MODULES = """layers layers.experimental models initializers regularizers constraints dtype_policies
    mixed_precision quantizers""".split()
# Keras saves the classes of these modules, though it does not export them: `x + 1`, or the layers of ConvNeXt.
_OPERATION_MODULES = ("keras.src.ops.", "keras.src.activations.", "keras.src.quantizers.")
_LAYER_MODULES = ("keras.src.applications.", "keras.src.legacy.layers", "tf_keras.src.applications.")
_UNEXPORTED_LAYERS = """Functional TFOpLambda SlicingOpLambda TensorFlowOpLayer AddLoss AddMetric ConvLSTMCell CuDNNGRU
    CuDNNLSTM""".split()
_TF_ACTIVATIONS = "softmax log_softmax relu relu6 leaky_relu elu selu gelu silu sigmoid tanh softplus softsign".split()
# Keras 2's TFOpLambda may call the functions of these TensorFlow modules, and these top-level functions.
_TF_MODULES = "math nn linalg image signal __operators__".split()
_TF_FUNCTIONS = """argsort boolean_mask broadcast_to cast clip_by_norm clip_by_value concat convert_to_tensor einsum
    ensure_shape expand_dims fill gather gather_nd identity norm one_hot ones ones_like pad range rank repeat reshape
    reverse roll shape size slice sort split squeeze stack stop_gradient strided_slice tensordot tile transpose unstack
    where zeros zeros_like""".split()
# keras-hub's image encoders that have no classifier of their own.
_HUB_ENCODERS = "CLIPVisionEncoder DINOV2Backbone DINOV3Backbone SigLIPVisionEncoder ViTDetBackbone".split()
# Objects that these packages register with Keras on import do not count as user-defined.
_LIBRARY_PACKAGES = frozenset({"keras", "tf_keras", "tensorflow", "tensorflow_probability", "keras_hub"})


class HubImportError(InputError):
    """keras-hub cannot be imported. `--trust_model` does not suppress this error."""


class AllowlistEntry(NamedTuple):
    """An allowed class or function.

    Attributes:
        name: The name under which it is saved.
        value: The class or function.
        namespace: Its Keras namespace, such as "layers" or "ops". Names are unique only within a namespace.
    """

    name: str
    value: Callable[..., Any]
    namespace: str


def is_denied(value: Any) -> bool:
    """Returns whether `value` is one of `DENIED_CLASSES` or a subclass of one."""
    return inspect.isclass(value) and any(parent.__name__ in DENIED_CLASSES for parent in value.__mro__)


def get_package_name(value: Any) -> str:
    """Returns the top-level package that defines the class or function `value`."""
    return str(getattr(value, "__module__", None)).partition(".")[0]


def _get_members(root: Any, path: str, predicate: Callable[[Any], bool]) -> dict[str, Any]:
    """Returns the public members that satisfy `predicate` of the module at the dotted `path` under `root`."""
    for name in path.split("."):
        root = getattr(root, name, None)
    members = vars(root) if root else {}
    return {name: value for name, value in members.items() if predicate(value) and not name.startswith("_")}


def _find_subclasses(parent: type) -> set[type]:
    return {parent}.union(*map(_find_subclasses, parent.__subclasses__()))


def _group_by_name(entries: Iterator[AllowlistEntry]) -> dict[str, list[AllowlistEntry]]:
    """Returns `entries` grouped by name, without the denied classes."""
    entries_by_name: dict[str, list[AllowlistEntry]] = {}
    for entry in entries:
        if not is_denied(entry.value):
            entries_by_name.setdefault(entry.name, []).append(entry)
    return entries_by_name


@functools.cache
def get_keras_classes(library: ModuleType) -> Mapping[str, Sequence[AllowlistEntry]]:
    """Returns the allowed classes of `library`, which is Keras 3 or tf_keras, by name."""

    def iterate_entries() -> Iterator[AllowlistEntry]:
        for path in _CLASS_MODULES:
            for name, value in _get_members(library, path, inspect.isclass).items():
                if hasattr(value, "from_config") and not name.endswith("Optimizer"):
                    yield AllowlistEntry(name, value, path.partition(".")[0])
        for value in _find_subclasses(keras.Operation if library is keras else library.layers.Layer):
            is_unexported = get_package_name(value) == library.__name__ and value.__name__ in _UNEXPORTED_LAYERS
            if is_unexported or value.__module__.startswith(_LAYER_MODULES):
                yield AllowlistEntry(value.__name__, value, "layers")
            elif value.__module__.startswith(_OPERATION_MODULES):
                yield AllowlistEntry(
                    value.__name__, value, "activations" if ".activations." in value.__module__ else "ops"
                )

    return _group_by_name(iterate_entries())


@functools.cache
def get_keras_functions(library: ModuleType) -> Mapping[str, Sequence[AllowlistEntry]]:
    """Returns the allowed functions of `library` by name. A `preprocess_input` has its model family as namespace."""

    def iterate_entries() -> Iterator[AllowlistEntry]:
        for name, value in _get_members(library, "activations", inspect.isfunction).items():
            if name not in ("get", "serialize", "deserialize"):
                yield AllowlistEntry(name, value, "activations")
        for name in _TF_ACTIVATIONS:  # Keras 3 saves `activation=tf.nn.softmax` under a name that it cannot load.
            yield AllowlistEntry(getattr(tf.nn, name).__name__, getattr(tf.nn, name), "tensorflow")
        for name, value in _get_members(library, "ops", inspect.isfunction).items():
            yield AllowlistEntry(name, value, "ops")
        for family, module in _get_members(library, "applications", inspect.ismodule).items():
            if hasattr(module, "preprocess_input"):
                yield AllowlistEntry("preprocess_input", module.preprocess_input, family)

    return _group_by_name(iterate_entries())


@functools.cache
def get_tensorflow_functions() -> frozenset[str]:
    """Returns the names of the functions that a TFOpLambda layer may call."""
    names = set()
    for prefix, root in (("", tf), ("compat.v1.", tf.compat.v1), ("compat.v2.", tf)):
        names |= {prefix + name for name in _TF_FUNCTIONS}
        for path in _TF_MODULES:
            names |= {f"{prefix}{path}.{name}" for name in _get_members(root, path, inspect.isfunction)}
    return frozenset(names)


@functools.cache
def get_hub_classes() -> Mapping[str, Sequence[AllowlistEntry]]:
    """Returns keras-hub's image classifiers, their backbones and preprocessors, and its modeling layers, by name.

    Raises:
        HubImportError: If keras-hub cannot be imported.
    """
    try:
        hub = importlib.import_module("keras_hub")
    except MemoryError:
        raise
    except Exception as error:
        raise HubImportError(
            f"The model needs keras-hub, which cannot be imported: {summarize_error(error)}\n"
            "Install it, together with a compatible Keras: pip install 'tfrobust[hub]'"
        ) from error
    public_classes = _get_members(hub, "models", inspect.isclass) | _get_members(hub, "layers", inspect.isclass)
    base_classes = (hub.models.ImageClassifier, hub.models.ImageClassifierPreprocessor, hub.layers.ImageConverter)
    allowed = {value for value in public_classes.values() if issubclass(value, base_classes)}
    allowed |= {value.backbone_cls for value in allowed if issubclass(value, base_classes[0]) and value.backbone_cls}
    allowed |= {public_classes[name] for name in _HUB_ENCODERS if name in public_classes}
    allowed |= {
        value for value in public_classes.values() if value.__module__.startswith("keras_hub.src.layers.modeling.")
    }
    return _group_by_name(AllowlistEntry(value.__name__, value, "hub") for value in allowed)


class UserObjects(NamedTuple):
    """The objects that the user imported or registered with Keras. tfrobust's layers and losses are registered.

    Attributes:
        imported: The classes and functions of the `--import` modules, by name.
        packages: The top-level packages of those modules.
    """

    imported: Mapping[str, Any]
    packages: frozenset[str] = frozenset()

    def is_user_defined(self, value: Any) -> bool:
        """Returns whether `value` is user-defined, as opposed to registered by a library on import."""
        return get_package_name(value) not in _LIBRARY_PACKAGES - self.packages

    def find(self, library: ModuleType, name: str) -> AllowlistEntry | None:
        """Returns the user-defined class or function of `library` that is saved as `name`, if any."""
        registered = library.saving.get_custom_objects()
        functions = [
            value for key, value in registered.items() if key.endswith(f">{name}") and inspect.isfunction(value)
        ]
        for value in (library.saving.get_registered_object(name), self.imported.get(name), *functions):
            if value is not None and self.is_user_defined(value):
                return AllowlistEntry(name, value, "user")
        return None
