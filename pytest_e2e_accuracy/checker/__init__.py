"""The check itself: a plan, its runs, and one comparison."""
