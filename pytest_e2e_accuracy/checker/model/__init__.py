"""The model and its calls, and private copies of both."""
