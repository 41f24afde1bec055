"""The parts that the methods share."""
