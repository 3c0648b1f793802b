"""Recorded statuses."""
