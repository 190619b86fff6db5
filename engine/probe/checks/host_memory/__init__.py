"""Reads the process's memory now and then, and more rarely looks for what grows in it."""
