"""From a model's name to a module and its inputs, one suite a module."""
