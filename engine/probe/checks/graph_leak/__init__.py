"""Finds autograd graphs that pile up: those of past steps, and those that no backward uses."""
