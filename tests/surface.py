"""Describes the public signatures and the op definitions as JSON. Run it to pin a release."""

import inspect
import json
import sys
from pathlib import Path

from google.protobuf import json_format
from tensorflow.python.framework import op_def_registry

import mxrec


def _parameters(function):
    """Name, kind and default of each."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def _describe(path, thing):
    if inspect.ismodule(thing):
        for name in thing.__all__:
            yield from _describe(f"{path}.{name}", getattr(thing, name))
    elif inspect.isclass(thing):
        yield path, [] if path.endswith(".table") else _parameters(thing.__init__)
        own = [vars(base) for base in thing.__mro__ if base.__module__.startswith("mxrec")]
        for name in sorted({name for names in own for name in names}):
            if name == "__call__" or not name.startswith("_"):
                member = getattr(thing, name)
                yield f"{path}.{name}", _parameters(member) if callable(member) else "attribute"
    else:
        yield path, _parameters(thing) if callable(thing) else repr(thing)


def signatures():
    table = type(mxrec.SparseEmbedding(1).table)
    return dict([*_describe("mxrec", mxrec), *_describe("mxrec.SparseEmbedding.table", table)])


def op_definitions():
    names = [name for name in dir(mxrec._tf.library.ops) if name.startswith("Mxrec")]
    return {name: json_format.MessageToDict(op_def_registry.get(name)) for name in names}


def write(folder):
    for name, entries in {"signatures": signatures(), "ops": op_definitions()}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
