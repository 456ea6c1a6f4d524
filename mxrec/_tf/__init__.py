"""The interface to TensorFlow and Keras: the op library, its gradients, files and private names."""
