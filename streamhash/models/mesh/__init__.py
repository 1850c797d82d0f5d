"""The MESH encoder and its components."""
