"""The one process of a run, on each machine, that starts and kills the children."""
