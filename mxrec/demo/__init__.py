"""What `mxrec demo` runs. Start with model.py.

This package is an example to read and copy, not an interface: only the command is public, and any
name here may change.
"""

from mxrec import SparseEmbedding  # noqa: F401 (If TensorFlow is missing, this says what to do.)
