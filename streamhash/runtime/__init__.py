"""Parallel execution, the memory budget, scratch storage and progress bars."""
