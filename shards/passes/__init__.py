"""Changes to a whole graph that keep what it computes."""
