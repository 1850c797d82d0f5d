"""Numba over plain arrays. Nothing here knows about files, Dask or models."""
