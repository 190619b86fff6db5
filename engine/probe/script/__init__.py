"""Reads the frames, variables and source of the user's script, and runs none of its code."""
