"""Where the arithmetic runs: threads, compiled loops and the GPU."""
