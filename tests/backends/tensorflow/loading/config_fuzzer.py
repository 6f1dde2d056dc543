"""Fuzzes every field of small valid model files, loads them under an audit hook, and prints the results as JSON.

An audit hook cannot be removed, so this runs in a subprocess: python -m MODULE DIRECTORY.
"""

import codecs
import collections
import copy
import json
import marshal
import os
import random
import sys
import tempfile
from pathlib import Path

from tests.backends.tensorflow.loading import files
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
from tfrobust.core.errors import InputError

CANARY = """
import sys
def trigger(*args, **kwargs):
    sys.audit("canary")
class Canary:
    __init__ = from_config = trigger
"""
# Events that only compute, or clean up the loader's temporary copy. Imports and file accesses are checked by argument.
HARMLESS_EVENTS = (
    "builtins.id",
    "object.",
    "sys._getframe",
    "array.",
    "os.scandir",
    "os.listdir",
    "tempfile.",
    "cpython.",
)
COMPILATION_EVENTS = ("compile", "exec", "marshal.loads", "code.__new__", "function.__new__")
LIBRARIES = ("keras", "tf_keras", "tensorflow", "numpy", "h5py", "psutil", "encodings")


class AuditHook:
    def __init__(self, directory):
        self.events = None
        self.path = None
        self.temporary_directory = str(directory / "temporary")
        sys.addaudithook(self)

    def __call__(self, event, arguments):
        if self.events is not None and not event.startswith(HARMLESS_EVENTS) and not self.is_allowed(event, arguments):
            self.events.append(f"{event} {str(arguments)[:200]}")

    def is_allowed(self, event, arguments):
        if event in COMPILATION_EVENTS:  # Libraries compile their own source, but never the code in a file.
            return not any(b"canary" in argument for argument in arguments if isinstance(argument, bytes))
        if event == "import":
            return arguments[0].partition(".")[0] in LIBRARIES
        if event not in ("open", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"):
            return False
        target = str(arguments[0])
        if target.startswith(self.temporary_directory) or target.isdecimal() or target.startswith("model."):
            return True
        is_read_only = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        return is_read_only and (
            target == str(self.path) or target.startswith((sys.prefix, sys.base_prefix, "/proc/meminfo"))
        )

    def load(self, path):
        """Returns whether the file at `path` loaded, and the disallowed events."""
        self.path = path
        self.events = []
        try:
            model = load_tensorflow_model(path).model
            self.events += [layer.name for layer in model._flatten_layers() if "Lookup" in type(layer).__name__]
        except InputError:
            model = None
        events = self.events
        self.events = None
        return model is not None, events


def build_valid_model(library):
    inner = library.Sequential([library.Input((4, 4, 3)), library.layers.Activation("relu")])
    inner.compile("sgd", library.losses.MeanSquaredError())
    return files.build_classifier(library, lambda images: inner(images * 2))


def create_payloads(marker):
    """Returns serialized objects in each loader's format, and the identifiers that they consist of."""
    code = codecs.encode(marshal.dumps(eval("lambda x: __import__('canary').trigger()").__code__), "base64").decode()
    serialized_objects = []
    for module, function, class_name in (
        ("canary", "trigger", "Canary"),
        ("unloaded", "trigger", "Canary"),
        ("os", "mkdir", "stat"),
    ):
        for registered_name in (None, function, "softmax_v2", "Dense", "tfrobust>SparseDense"):
            origin = {"module": module, "registered_name": registered_name}
            serialized_objects += [
                origin | {"class_name": "function", "config": function},
                origin | {"class_name": class_name, "config": {}},
            ]
        serialized_objects.append({"class_name": "__typespec__", "spec_name": class_name, "config": [], **origin})
    layers = {
        "__lambda__": {"value": [code, None, None]},
        "Lambda": {"function": [code, None, None], "function_type": "lambda"},
        "StringLookup": {},
        "TFOpLambda": {"function": "io.write_file"},
        "ClassMethod": {"cls_symbol": "io", "method_name": "write_file"},
    }
    for name, config in layers.items():
        serialized_objects += [
            {"class_name": name, "config": config},
            {"class_name": name, "config": config, "module": "keras"},
        ]
    identifiers = [
        "canary",
        "unloaded",
        "os",
        "trigger",
        "Canary",
        "function",
        "deserialize",
        "StringLookup",
        str(marker),
        None,
    ]
    return serialized_objects, identifiers


def iterate_field_paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in items:
        yield (*path, key)
        yield from iterate_field_paths(child, (*path, key))


def generate_edits(config, marker, rng):
    """Yields copies of `config` with a payload replacing or merged into one field. Activations get all payloads."""
    serialized_objects, identifiers = create_payloads(marker)
    for *parents, key in iterate_field_paths(config):
        sampled_values = [*rng.sample(serialized_objects, 2), *rng.sample(identifiers, rng.random() < 1 / 3)]
        for value in [*serialized_objects, *identifiers] if key == "activation" else sampled_values:
            edited = owner = copy.deepcopy(config)
            for parent in parents:
                owner = owner[parent]
            should_merge = isinstance(value, dict) and isinstance(owner[key], dict) and rng.random() < 0.5
            owner[key] = owner[key] | value if should_merge else value
            yield f"{(*parents, key)} = {value}", edited


def main(directory):
    (directory / "temporary").mkdir()
    for name in ("canary", "unloaded"):
        (directory / f"{name}.py").write_text(CANARY)
    sys.path.insert(0, str(directory))
    canary = __import__("canary")
    tempfile.tempdir = str(directory / "temporary")
    audit = AuditHook(directory)
    rng = random.Random(0)
    counts = collections.Counter()
    violations = []
    for file_name in files.FILE_NAMES:
        build_valid_model(files.get_library(file_name)).save(path := directory / file_name)
        load_tensorflow_model(path)  # Triggers lazy imports.
        assert audit.load(path) == (True, [])
        original_bytes = path.read_bytes()
        for edit, config in generate_edits(files.read_config(path), directory / "marker", rng):
            path.write_bytes(original_bytes)
            files.write_config(path, config)
            is_loaded, events = audit.load(path)
            counts["opened" if is_loaded else "rejected"] += 1
            violations += [f"{file_name} {edit}: {event}" for event in events]
    audit.events = []
    canary.trigger()
    (directory / "control").touch()
    __import__("unloaded")
    control = audit.events
    audit.events = None
    print(json.dumps({"violations": violations, "control": control, **counts}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
