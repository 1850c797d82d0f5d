"""Kernels that build and apply kNN graphs."""
