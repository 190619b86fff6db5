"""Explains what the graph cannot, from the variables and the source of the script."""
