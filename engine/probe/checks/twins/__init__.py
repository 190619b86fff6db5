"""Distances between tensors that should stay equal."""
