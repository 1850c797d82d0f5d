"""Fitting of KSpH models."""
