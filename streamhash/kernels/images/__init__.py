"""Kernels that compare the signatures of photos."""
