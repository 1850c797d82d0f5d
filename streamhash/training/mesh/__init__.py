"""Fitting of MESH models."""
