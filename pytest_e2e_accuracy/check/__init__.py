"""Runs a model eagerly, compiled and in float64, and judges the difference."""
