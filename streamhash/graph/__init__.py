"""Nearest-neighbor graphs, their weights and their Laplacians."""
