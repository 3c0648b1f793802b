"""Tells a fault from rounding, for a key and for a kernel alike."""
