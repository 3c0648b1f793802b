"""Two checks in which rounding does not pile up: of the final graphs, and of each kernel."""
