"""Keeps the modules importable that a released pickle may name.

A pickle finds a class by the module that defined it when the pickle was written.
"""

import sys

from mxrec import distributed
from mxrec._config import thresholds
from mxrec._keras import table_weights
from mxrec._keras.layers import collection, embedding
from mxrec._keras.training import distributed_callback
from mxrec._recsdk import feature_spec

_MOVED = {
    "mxrec._anchor": table_weights,
    "mxrec._collection": collection,
    "mxrec._feature_spec": feature_spec,
    "mxrec._layer": embedding,
    "mxrec._thresholds": thresholds,
    f"{distributed.__name__}._callback": distributed_callback,
}

for _name, _module in _MOVED.items():
    _package, _, _attribute = _name.rpartition(".")
    sys.modules[_name] = _module
    setattr(sys.modules[_package], _attribute, _module)
