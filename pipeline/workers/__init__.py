"""Machines, and the placing of tasks on them. A task is plain data, needs no Ray, and may be run twice."""
