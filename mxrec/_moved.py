"""Keeps the modules importable that a released pickle may name.

A pickle finds a class by the module that defined it when the pickle was written.
"""

import importlib
import sys
import types

# Each module, with its earlier names.
_MOVED = {
    "_checkpoint.changes": ["_saving.changes"],
    "_config.table_config": ["_thresholds", "_config.thresholds"],
    "_keras.layers.collection": ["_collection", "_layers.collection"],
    "_keras.layers.embedding": ["_layer", "_layers.embedding"],
    "_keras.table_weights": ["_anchor"],
    "_keras.training.distributed_callback": [
        "distributed._callback",
        "_training.distributed_callback",
    ],
    "_keras.training.table_stats": ["_training.table_stats"],
    "_recsdk.feature_spec": ["_feature_spec", "_config.feature_spec"],
}

for _package in "mxrec._layers", "mxrec._saving", "mxrec._training":
    sys.modules[_package] = types.ModuleType(_package)
for _new, _names in _MOVED.items():
    for _old in _names:
        sys.modules[f"mxrec.{_old}"] = importlib.import_module(f"mxrec.{_new}")
