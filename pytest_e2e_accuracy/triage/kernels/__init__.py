"""Finds the first generated kernel that turns right inputs into wrong outputs."""
