"""A read-only HTTP API and search page over one index, as a client of the public API."""
