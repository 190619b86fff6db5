"""Checks of what a loss is given: its input, its target, its labels and their weights."""
