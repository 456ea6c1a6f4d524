"""Checks and times the GPU kernels against PyTorch. See docs/gpu.md."""
