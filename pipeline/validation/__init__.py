"""The gate that a model must pass."""
