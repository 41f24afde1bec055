"""Weight-only quantization: how a weight is stored, and the nodes that read it."""
