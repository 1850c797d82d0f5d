"""Fitted models: immutable arrays that map vectors to codes. This package imports no training code."""
