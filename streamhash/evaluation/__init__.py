"""Quality measurements of indexes and methods, through the public API."""
