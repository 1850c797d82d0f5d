"""Kernels of the trainers and of the ranking metrics."""
