"""The read path: query planning and execution over a snapshot."""
