"""Data types and algorithms that several layers share."""
