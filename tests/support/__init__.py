"""Fixtures and oracles that several test modules share."""
