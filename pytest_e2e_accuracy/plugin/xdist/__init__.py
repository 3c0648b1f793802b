"""A run on xdist's workers."""
