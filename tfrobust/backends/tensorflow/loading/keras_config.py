"""Rebuilds a model's configuration from the allowlist.

Keras has several loaders, which identify a serialized object by different fields, so none of them receives the
file's configuration. Each serialized object is looked up in the allowlist and rewritten as a custom object without a
module. The loader receives the matched entries and has no name to import. `compile_config` is dropped at every depth.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrobust.backends.tensorflow.loading import keras_allowlist
from tfrobust.backends.tensorflow.loading.keras_allowlist import AllowlistEntry, UserObjects
from tfrobust.backends.tensorflow.loading.operation_allowlist import require_allowed_ops
from tfrobust.backends.tensorflow.loading.safety import create_unsafe_content_error
from tfrobust.core.errors import InputError

# Plain values that JSON cannot represent directly.
_LITERAL_PATTERN = re.compile("__(keras_tensor|tensor|numpy|bytes|slice|ellipsis|tuple)__|TensorShape")
_LITERAL_FIELDS = ("class_name", "config", "items", "value")
# The fields of a serialized object that specify its context in the model rather than its type.
_CONTEXT_FIELDS = ("name", "inbound_nodes", "build_config", "shared_object_id", "__passive_serialization__")
# Config keys whose string values Keras resolves to a callable.
_CALLABLE_KEY_PATTERN = re.compile(r"(?:\w+_)?(activation|initializer|regularizer|constraint|layer|cell)")
_INITIALIZER_ALIASES = ("uniform", "normal", "one", "zero", "gaussian", "laplacian")
_ELLIPSIS = "builtins.Ellipsis"


class RebuiltConfig(NamedTuple):
    """A configuration for Keras to load, and the custom objects that it refers to."""

    config: dict[str, Any]
    custom_objects: dict[str, Any]


def rebuild_config(
    config: Any, library: ModuleType, user_objects: UserObjects, *, trusted: bool, is_hdf5: bool = False
) -> RebuiltConfig:
    """Rebuilds `config` so that it refers only to allowed and user-defined objects.

    Args:
        config: The model configuration from a file.
        library: Keras 3 or tf_keras.
        user_objects: The user-defined classes and functions.
        trusted: Whether to pass through objects that are not on the allowlist instead of rejecting them.
        is_hdf5: Whether the result is for the loader of `.h5` files.

    Raises:
        InputError: If `config` does not describe a model, or refers to an object that is not allowed.
    """
    if not isinstance(config, dict) or "class_name" not in config:
        raise InputError("The file's configuration does not describe a model.")
    rebuilder = _ConfigRebuilder(library, user_objects, trusted, is_hdf5)
    rebuilt = rebuilder.rebuild_value(config if is_hdf5 else {"module": ""} | config)
    return RebuiltConfig(rebuilt, rebuilder.custom_objects)


def create_unknown_object_error(name: str) -> InputError:
    """Returns the error for the custom class or function `name`, which was not imported."""
    return InputError(
        f"The model uses the custom class or function {name}. Pass --import=MODULE with the module that defines it."
    )


def _create_rejection_error(module: str, name: str, *, is_function: bool) -> InputError:
    package = module.partition(".")[0]
    short_name = name.rpartition(">")[2]
    if short_name in keras_allowlist.DENIED_CLASSES or short_name == "__lambda__":
        return create_unsafe_content_error(f"a {short_name.strip('_')} layer")
    is_library = package in ("keras", "tf_keras", "tensorflow", "keras_hub")
    if is_library or package in sys.stdlib_module_names - {"builtins", "__main__"}:
        return create_unsafe_content_error(f"{'a call' if is_function else 'an object'} of {module}.{name}")
    if is_function:
        return InputError(
            f"{create_unknown_object_error(name).args[0]} Or, if you trust its source, pass --trust_model."
        )
    return create_unknown_object_error(name)


def _select_entry(entries: Sequence[AllowlistEntry], module: str, item: Mapping[str, Any]) -> AllowlistEntry:
    """Selects among `entries` of the same name, such as the `Identity` layer, operation and initializer."""
    entries = [entry for entry in entries if entry.value.__module__ == module] or entries
    default_namespaces = ("ops", "activations") if "inbound_nodes" in item else ("initializers",)
    namespaces = (*reversed(module.split(".")), *default_namespaces)
    return next((entry for namespace in namespaces for entry in entries if entry.namespace == namespace), entries[0])


class _ConfigRebuilder:
    """Rebuilds one configuration, and collects in `custom_objects` the objects that it refers to."""

    def __init__(self, library: ModuleType, user_objects: UserObjects, trusted: bool, is_hdf5: bool) -> None:
        self._library = library
        self._user_objects = user_objects
        self._trusted = trusted
        self._is_hdf5 = is_hdf5
        # Custom layers may look up the user's other objects by their plain names.
        self.custom_objects = {
            name: value
            for name, value in user_objects.imported.items()
            if user_objects.is_user_defined(value) and (trusted or not keras_allowlist.is_denied(value))
        }

    def rebuild_value(self, value: Any) -> Any:
        """Returns the rebuilt form of `value`, which is any node of a configuration."""
        if isinstance(value, list):
            return [self.rebuild_value(child) for child in value]
        if not isinstance(value, dict):
            return self._validate_string(value) if isinstance(value, str) else value
        if "_TYPE" in value and not self._trusted:  # Keras 2 would parse an adjacent string as further config.
            raise create_unsafe_content_error("an encoded composite tensor")
        if "class_name" not in value:
            return self._rebuild_fields(value)
        try:
            return self._rebuild_object(value)
        except InputError as error:
            if not self._trusted or isinstance(error, keras_allowlist.HubImportError):
                raise
        return self._rebuild_fields({key: child for key, child in value.items() if key != "compile_config"})

    def _rebuild_fields(self, item: Mapping[str, Any], keys: Sequence[str] | None = None) -> dict[str, Any]:
        return {key: self.rebuild_value(value) for key, value in item.items() if keys is None or key in keys}

    def _validate_string(self, text: str) -> str:
        """Returns `text` if it is safe. Keras's loaders replace a string with the object registered under it."""
        registered = None if self._trusted else self._library.saving.get_registered_object(text)
        if registered is not None and (
            keras_allowlist.is_denied(registered) or not self._user_objects.is_user_defined(registered)
        ):
            raise create_unsafe_content_error(f"an object of {text}")
        return text

    def _rebuild_object(self, item: Mapping[str, Any]) -> Any:
        """Returns the rebuilt form of the serialized object `item`."""
        name = item["class_name"]
        if name == "__ellipsis__" and self._is_hdf5 and self._library is keras:  # Its two decoders conflict.
            self.custom_objects[_ELLIPSIS] = Ellipsis
            return _ELLIPSIS
        if _LITERAL_PATTERN.fullmatch(str(name)):
            return self._rebuild_fields(item, _LITERAL_FIELDS)
        if name == "TypeSpec" and item.get("type_spec") == "tf.TensorSpec":
            return self._rebuild_fields(item, ("class_name", "type_spec", "serialized"))
        if name == "__typespec__" and item.get("spec_name") == "TensorSpec":
            spec = {"module": tf.TensorSpec.__module__, "registered_name": None}
            return self._rebuild_fields(item, ("class_name", "spec_name", "config")) | spec
        if name == "function":
            return self._serialize_function(self._resolve_function(str(item.get("config")), item))
        entry = self._resolve_class(item)
        rebuilt = self._serialize_class(entry, "module" in item)
        rebuilt["config"] = self._rebuild_arguments(entry, item.get("config"))
        context = self._rebuild_fields(item, _CONTEXT_FIELDS)
        if self._library is not keras and entry.namespace == "layers" and entry.name != "Functional":
            context.pop("build_config", None)  # Keras 2 builds its own layers by calling them.
        return context | rebuilt

    def _find_user_object(self, *names: Any) -> AllowlistEntry | None:
        entries = (self._user_objects.find(self._library, name) for name in names if isinstance(name, str))
        return next(filter(None, entries), None)

    def _resolve_class(self, item: Mapping[str, Any]) -> AllowlistEntry:
        """Returns the allowlist entry of the class that `item` names, or raises `InputError`."""
        name = str(item["class_name"])
        module = str(item.get("module", "") or "")
        package = module.partition(".")[0]
        is_keras_module = package in ("keras", "tf_keras")
        entries: Sequence[AllowlistEntry] = ()
        if is_keras_module or item.get("module", "") == "":  # A module of None is the user's `__main__`.
            short_name = name.removeprefix("Custom>") if name.startswith("Custom>Custom") else name
            allowlist = keras_allowlist.get_keras_classes(self._library)
            entries = allowlist.get(short_name) or allowlist.get(re.sub("V[12]$", "", short_name), ())
            if isinstance(item.get("config"), dict) and "trainable" in item["config"]:  # Only layers have this key.
                entries = [candidate for candidate in entries if candidate.namespace in ("layers", "models")]
        entry = None if is_keras_module and entries else self._find_user_object(item.get("registered_name"), name)
        if not entry and self._library is keras and (package == "keras_hub" or name.startswith("keras_hub>")):
            entries = keras_allowlist.get_hub_classes().get(name.removeprefix("keras_hub>"), ())
        if not entry and not entries:
            raise _create_rejection_error(module, name, is_function=False)
        entry = entry or _select_entry(entries, module, item)
        if keras_allowlist.is_denied(entry.value) and not self._trusted:
            raise create_unsafe_content_error(f"a {entry.value.__name__} layer")
        return entry

    def _resolve_function(self, name: str, item: Mapping[str, Any]) -> AllowlistEntry:
        """Returns the allowlist entry of the function `name` in the module of `item`, or raises `InputError`."""
        module = item.get("module", "builtins")
        module_path = str(module).split(".")
        if module_path[0] in ("keras", "tf_keras"):
            namespaces = module_path[::-1]
            user_entry = None
        else:
            namespaces_by_package = {"builtins": ["activations", "tensorflow"], "tensorflow": ["tensorflow"]}
            namespaces = namespaces_by_package.get(module_path[0], [])
            user_entry = self._find_user_object(name, item.get("registered_name"))
        entries = keras_allowlist.get_keras_functions(self._library).get(name, ())
        entry = user_entry or next(
            (candidate for namespace in namespaces for candidate in entries if candidate.namespace == namespace), None
        )
        if entry is None or keras_allowlist.is_denied(entry.value):
            raise _create_rejection_error(str(module), name, is_function=True)
        return entry

    def _register(self, entry: AllowlistEntry) -> str:
        """Adds `entry` to the custom objects, and returns its key."""
        key = entry.name if entry.namespace == "user" else f"{entry.value.__module__}.{entry.value.__name__}"
        self.custom_objects[key] = entry.value
        return key

    def _serialize_class(self, entry: AllowlistEntry, has_module: bool) -> dict[str, Any]:
        """Returns the fields that refer to `entry`. Keras reads those with no module as legacy, and drops ops' axes."""
        name = self._register(entry)
        if not has_module and entry.namespace not in ("ops", "activations", "hub"):
            return {"class_name": name}
        return {"module": None, "class_name": name, "registered_name": name}

    def _serialize_function(self, entry: AllowlistEntry) -> dict[str, Any] | str:
        name = self._register(entry)
        if self._is_hdf5 and self._library is not keras:  # That loader knows functions only as strings.
            return name
        return {"module": None, "class_name": "function", "config": name, "registered_name": name}

    def _rebuild_arguments(self, entry: AllowlistEntry, config: Any) -> Any:
        """Returns the rebuilt constructor arguments `config` of the class of `entry`."""
        is_user_class = entry.namespace == "user" and keras_allowlist.get_package_name(entry.value) != "tfrobust"
        if is_user_class and isinstance(config, dict) and "config" not in config:
            return self._rebuild_fields(config)  # The user's config may have a key named class_name.
        config = self.rebuild_value(config)
        if is_user_class or (entry.namespace == "hub" and not self._is_hdf5):
            return config
        if entry.name == "Sequential" and isinstance(config, list):  # As Keras wrote it until 2.2.
            config = {"layers": config}
        if not isinstance(config, dict):
            return {}
        for children in (config.get("layers", []), config.get("cells", [])):
            if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
                raise create_unsafe_content_error("a layer that is specified by name alone")
        if entry.name == "Sequential":  # Without a name, Keras 2 reads the config's keys as layer names.
            config.setdefault("name", "sequential")
        if entry.name in ("TFOpLambda", "SlicingOpLambda"):
            if str(config.get("function")) not in keras_allowlist.get_tensorflow_functions():
                raise create_unsafe_content_error(f"a call of tf.{config.get('function')}")
        elif entry.name == "TensorFlowOpLayer":
            node = config.get("node_def")
            require_allowed_ops({str(node.get("op")) if isinstance(node, dict) else "of an encoded node"})
        for key, value in config.items():
            if isinstance(value, str) and (role := _CALLABLE_KEY_PATTERN.fullmatch(key)):
                config[key] = self._resolve_identifier(role[1], value)
        return config

    def _resolve_identifier(self, role: str, name: str) -> Any:
        """Resolves a string argument `name`, as in `activation="relu"` or `kernel_initializer="he_normal"`."""
        if role == "activation":
            layers = keras_allowlist.get_keras_classes(self._library).get(name, ())
            if any(".activation." in candidate.value.__module__ for candidate in layers):  # Keras 2 takes "LeakyReLU".
                return name
            entry = self._resolve_function(name, {})
            return name if entry.namespace == "activations" else self._serialize_function(entry)
        if user_entry := self._find_user_object(name):
            return self._register(user_entry)
        entries = keras_allowlist.get_keras_classes(self._library).get(name, ())
        if name in _INITIALIZER_ALIASES or any(candidate.namespace == f"{role}s" for candidate in entries):
            return name
        if role == "regularizer" and name == "l1_l2":
            return name
        raise create_unknown_object_error(name)
