"""Compares a custom backward with finite differences of its forward."""
