"""The experts of a fused MoE node, a few at a time: running them, solving them and probing them."""
