"""Collision-free sparse embeddings for TensorFlow and Keras 3.

The names below are the public interface. Modules that start with an underscore are private.
"""

# First, since it says what to do about a TensorFlow that is missing or of another version.
from mxrec._tf import library as _library  # noqa: F401

# isort: split
from mxrec import _moved, callbacks, distributed, optimizers, profiler, validation  # noqa: F401
from mxrec._bags.matrix_bag import embedding_bag, embedding_bag_with_indices, embedding_lookup
from mxrec._checkpoint.changes import TableChanges, read_changes
from mxrec._export.export import export_model
from mxrec._keras import wrappers as _wrappers
from mxrec._keras.layers.collection import SparseEmbeddingCollection
from mxrec._keras.layers.embedding import SparseEmbedding
from mxrec._keras.layers.summary import summary
from mxrec._keras.saving.restore import restore_checkpoint
from mxrec._keras.saving.save import save_checkpoint
from mxrec._keras.training.explicit_step import apply_table_gradients
from mxrec._recsdk.feature_spec import FeatureSpec
from mxrec._recsdk.lifecycle import freeze, init, terminate
from mxrec._recsdk.lookups import sparse_lookup
from mxrec._recsdk.tables import create_table
from mxrec._tf import gradients as _gradients  # noqa: F401

_wrappers.install(_wrappers.AT_IMPORT)

__version__ = "0.3.0"

__all__ = [
    "FeatureSpec",
    "SparseEmbedding",
    "SparseEmbeddingCollection",
    "TableChanges",
    "apply_table_gradients",
    "callbacks",
    "create_table",
    "distributed",
    "embedding_bag",
    "embedding_bag_with_indices",
    "embedding_lookup",
    "export_model",
    "freeze",
    "init",
    "optimizers",
    "profiler",
    "read_changes",
    "restore_checkpoint",
    "save_checkpoint",
    "sparse_lookup",
    "summary",
    "terminate",
    "validation",
]
