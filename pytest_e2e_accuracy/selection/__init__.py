"""Which cases run, and what is expected of them."""
