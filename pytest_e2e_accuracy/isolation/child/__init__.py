"""A case's process, from both sides: starting it, and living in it."""
