"""Interprets tables: which columns are the vector, the id, the labels and the metadata."""
