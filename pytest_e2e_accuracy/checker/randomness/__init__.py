"""Gives every run the compiled run's random numbers."""
