"""Triton kernels. Each treats a row alike wherever it lies in a batch, and none uses atomics."""
