"""SavedModels of stock TensorFlow ops, which serve without mxrec."""
