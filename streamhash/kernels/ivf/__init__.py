"""Kernels of the inverted-list search."""
