"""The maths: arrays and statistics in, integer codes out. Weights are `[K, N]`: input channels by output columns."""
