"""Search over binary codes."""
