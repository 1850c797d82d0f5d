"""The write path: transactions, commits, merges and inverted-list maintenance."""
