"""From the command line to what a run is to do."""
