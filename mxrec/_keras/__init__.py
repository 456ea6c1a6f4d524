"""The adapter to Keras: the layers, the training step, and saving and restoring a model."""
