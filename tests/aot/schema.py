"""Finds the classes that a `.ulna` file can contain, and adds new ones to the record schema.

After adding an op or a field, run `python -m tests.aot.schema`. It never changes or removes a name.
"""

import pkgutil
import re
from importlib import import_module

from ulna.runtime import record_schema, serialization

STORED_PACKAGES = ["ulna.ops"]
"""Each of their dataclasses, named tuples and enums can be an op or an op's attribute."""
STORED_MODULES = ["ulna.backends.cpu.runtime.program", "ulna.compiler.specialization"]
STORED_CLASSES = {
    "ulna.backends.cpu.runtime.resize_rows": "ResizeRows",
    "ulna.backends.cpu.runtime.executable": "ArenaPool CpuExecutable",
    "ulna.backends.reference": "Instruction Interpreter",
    "ulna.formats.deferred": "ControlDependency",
    "ulna.formats.tflite.metadata": "Labels Normalization TfliteMetadata",
    "ulna.ir.dims": "Call Expr OpCall Symbol SymbolOrigin",
    "ulna.ir.guards": "Guard",
    "ulna.ir.nodes": "SourceLocation TupleGetItem",
    "ulna.ir.source": "Signature Subgraph",
    "ulna.ir.types": "OpaqueType Quantization TensorSpec TensorType TupleType",
    "ulna.runtime.compiled_file": "CompiledModel",
}


def list_stored_classes():
    module_names = list(STORED_MODULES)
    for package in STORED_PACKAGES:
        modules = pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
        module_names += [module.name for module in modules]
    classes = [
        value
        for module_name in module_names
        for value in vars(import_module(module_name)).values()
        if isinstance(value, type) and value.__module__ == module_name
        if serialization.is_record_class(value) and not getattr(value, "__abstractmethods__", None)
    ]
    for module_name, class_names in STORED_CLASSES.items():
        classes += [getattr(import_module(module_name), name) for name in class_names.split()]
    return classes


def read_entries(path=record_schema.SCHEMA_PATH):
    return record_schema.parse_entries(path.read_text().splitlines())


def extend_entries(entries):
    """Return `entries` with the classes and the fields that they lack."""
    entries_by_name = {entry.qualified_name: entry for entry in entries}
    for record_class in list_stored_classes():
        name = f"{record_class.__module__}:{record_class.__name__}"
        tags = {entry.tag for entry in entries_by_name.values()}
        entry = entries_by_name.get(name) or record_schema.SchemaEntry(
            make_tag(name, tags), name, []
        )
        field_names = serialization.list_field_names(record_class)
        new_fields = [field for field in field_names if field not in entry.python_names.values()]
        entries_by_name[name] = entry._replace(fields=[*entry.fields, *new_fields])
    return sorted(entries_by_name.values())


def make_tag(qualified_name, existing_tags):
    """Return a tag such as `op.conv`, which includes the module's name only if it is ambiguous."""
    module_name, class_name = qualified_name.split(":")
    namespaces = {"ulna.ops": "op", "ulna.backends.cpu": "cpu", "ulna.ir": "ir"}
    namespace = next(
        (name for prefix, name in namespaces.items() if module_name.startswith(prefix)), "model"
    )
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name.strip("_")).lower()
    tag = f"{namespace}.{name}"
    return f"{namespace}.{module_name.split('.')[-1]}.{name}" if tag in existing_tags else tag


def update_schema():
    entries = extend_entries(read_entries())
    lines = [" ".join([entry.tag, entry.qualified_name, *entry.fields]) for entry in entries]
    record_schema.SCHEMA_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    update_schema()
