"""Checkpoints and exports. The formats are described in docs/saving.md."""
