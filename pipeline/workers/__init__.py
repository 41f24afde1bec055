"""Machines, and the placing of tasks on them."""
