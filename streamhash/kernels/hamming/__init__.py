"""Kernels over binary codes."""
