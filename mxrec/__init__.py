"""Collision-free sparse embeddings for TensorFlow and Keras 3.

The names below are the public interface. Modules that start with an underscore are private.
"""

from mxrec import _gradients, optimizers, validation  # noqa: F401 (registers the gradients)
from mxrec._bag import embedding_bag, embedding_bag_with_indices, embedding_lookup
from mxrec._feature_spec import FeatureSpec
from mxrec._layer import SparseEmbedding
from mxrec._lifecycle import freeze, init, terminate
from mxrec._recsdk import create_table, sparse_lookup

__version__ = "0.1.0"

__all__ = [
    "FeatureSpec",
    "SparseEmbedding",
    "create_table",
    "embedding_bag",
    "embedding_bag_with_indices",
    "embedding_lookup",
    "freeze",
    "init",
    "optimizers",
    "sparse_lookup",
    "terminate",
    "validation",
]
