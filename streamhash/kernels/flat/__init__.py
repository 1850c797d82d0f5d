"""Kernels of the exhaustive search and of rescoring."""
