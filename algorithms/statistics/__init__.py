"""What calibration learns from activations."""
