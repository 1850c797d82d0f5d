"""Photo indexes: file discovery, decoding, encoding, synchronization and HTML pages."""
