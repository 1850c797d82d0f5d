"""Duplicate detection, by vector and by code."""
