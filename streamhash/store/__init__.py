"""The on-disk format, and immutable snapshots of it."""
