"""Shards, and what they will cost. No weight is read."""
