"""The Keras layers, and their place in Keras's files and summaries."""
