"""Writes scripts that show a failure with torch alone."""
