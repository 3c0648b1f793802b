"""Reports, each a function of results and of nothing else."""
