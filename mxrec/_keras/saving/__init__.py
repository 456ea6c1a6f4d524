"""Saves and restores a model's checkpoints. The formats are described in docs/formats.md."""
