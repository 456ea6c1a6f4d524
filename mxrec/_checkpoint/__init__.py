"""The files of checkpoints, and all that reads them without a model. It needs no TensorFlow."""
