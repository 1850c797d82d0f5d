"""The public calls that find duplicates."""
