"""Backends of the photo pipeline, and the pretrained encoders that they run."""
