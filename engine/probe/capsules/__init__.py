"""Keeps a bad step in a capsule, and puts one back into a script that has just started."""
