"""Collision-free sparse embeddings for TensorFlow and Keras 3.

The names below are the public interface. Modules that start with an underscore are private.
`checkpoints`, `read_changes`, `errors` and `profiler` also work without TensorFlow, and under any
Keras backend.
"""

from typing import TYPE_CHECKING, NoReturn

from mxrec._base import install as _install

_WHY_NO_LAYERS = _install.why_no_layers()

from mxrec import checkpoints, errors, profiler  # noqa: E402
from mxrec._checkpoint.changes import TableChanges, read_changes  # noqa: E402

if _WHY_NO_LAYERS is None:
    from mxrec import _moved, callbacks, distributed, optimizers, validation  # noqa: F401
    from mxrec._bags.matrix_bag import embedding_bag, embedding_bag_with_indices, embedding_lookup
    from mxrec._export.export import export_model
    from mxrec._keras import wrappers as _wrappers
    from mxrec._keras.layers.collection import SparseEmbeddingCollection
    from mxrec._keras.layers.embedding import SparseEmbedding
    from mxrec._keras.layers.summary import summary
    from mxrec._keras.prefetching import prefetch
    from mxrec._keras.saving.restore import restore_checkpoint
    from mxrec._keras.saving.save import save_checkpoint
    from mxrec._keras.training.explicit_step import apply_table_gradients
    from mxrec._recsdk.feature_spec import FeatureSpec
    from mxrec._recsdk.lifecycle import freeze, init, terminate
    from mxrec._recsdk.lookups import sparse_lookup
    from mxrec._recsdk.tables import create_table

    _wrappers.install("import")
elif not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        if name in __all__:
            raise ImportError(_WHY_NO_LAYERS)
        raise AttributeError(f"module 'mxrec' has no attribute {name!r}")


__version__ = "0.3.0"

__all__ = [
    "FeatureSpec",
    "SparseEmbedding",
    "SparseEmbeddingCollection",
    "TableChanges",
    "apply_table_gradients",
    "callbacks",
    "checkpoints",
    "create_table",
    "distributed",
    "embedding_bag",
    "embedding_bag_with_indices",
    "embedding_lookup",
    "errors",
    "export_model",
    "freeze",
    "init",
    "optimizers",
    "prefetch",
    "profiler",
    "read_changes",
    "restore_checkpoint",
    "save_checkpoint",
    "sparse_lookup",
    "summary",
    "terminate",
    "validation",
]
