"""Durable writes, the writer lock and checksummed section files."""
