"""Quantized activations: which nodes take them, and their rewrite."""
