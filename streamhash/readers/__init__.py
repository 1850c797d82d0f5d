"""Readers of features, ids, labels and columns."""
