"""Child processes, time limits, cards and their memory."""
