"""The compiled run."""
