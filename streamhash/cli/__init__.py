"""The command line: argument parsing and output, as a client of the public API."""
