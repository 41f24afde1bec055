"""Calibrating and solving: as one wave, or a site at a time."""
