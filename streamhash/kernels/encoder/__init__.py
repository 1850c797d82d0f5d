"""CPU layers of vision transformers."""
