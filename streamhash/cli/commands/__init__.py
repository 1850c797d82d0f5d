"""The subcommands. Each imports its implementation only when it runs."""
