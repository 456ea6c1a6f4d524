"""Collision-free sparse embeddings for TensorFlow and Keras 3.

The names below are the public interface. Modules that start with an underscore are private.
"""

from mxrec import _gradients, callbacks, distributed, optimizers, profiler, validation  # noqa: F401
from mxrec._bag import embedding_bag, embedding_bag_with_indices, embedding_lookup
from mxrec._checkpoints.restoring import restore_checkpoint
from mxrec._checkpoints.saving import save_checkpoint
from mxrec._collection import SparseEmbeddingCollection
from mxrec._explicit_step import apply_table_gradients
from mxrec._export import export_model
from mxrec._feature_spec import FeatureSpec
from mxrec._layer import SparseEmbedding
from mxrec._lifecycle import freeze, init, terminate
from mxrec._recsdk import create_table, sparse_lookup
from mxrec._summary import summary

__version__ = "0.2.0"

__all__ = [
    "FeatureSpec",
    "SparseEmbedding",
    "SparseEmbeddingCollection",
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
    "restore_checkpoint",
    "save_checkpoint",
    "sparse_lookup",
    "summary",
    "terminate",
    "validation",
]
