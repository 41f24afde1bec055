"""The integers that weights are rounded to."""
