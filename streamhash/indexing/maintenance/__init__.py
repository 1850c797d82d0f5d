"""Maintenance: merging shards and updating the search index. It never changes what an index holds."""
