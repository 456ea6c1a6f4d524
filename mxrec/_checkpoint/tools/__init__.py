"""The tools behind `mxrec.checkpoints`, which work on a directory without the model's code."""
