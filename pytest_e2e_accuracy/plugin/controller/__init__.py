"""The books of a run, its files and its exit code."""
