"""Each variant is a function from a plan to a plan, with a test of its effect."""
