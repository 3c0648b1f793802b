"""From an item to its attempts and its result."""
