"""Describes the op definitions as JSON. Run it to pin a release."""

import json
import sys
from pathlib import Path

from google.protobuf import json_format
from tensorflow.python.framework import op_def_registry

import mxrec


def op_definitions():
    names = [name for name in dir(mxrec._tf.library.ops) if name.startswith("Mxrec")]
    return {name: json_format.MessageToDict(op_def_registry.get(name)) for name in names}


def write(folder):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in op_definitions().items())
    (folder / "ops.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
