"""The operating system's processes, limits, locks and folders."""
