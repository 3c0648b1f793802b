"""Replays a recorded night through the real scheduling, against fake cards."""
