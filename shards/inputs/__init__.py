"""What a graph's inputs mean, and how each is fed."""
