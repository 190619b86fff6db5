"""Reads the script's tensors: norms, samples and snapshots, and their way to the host."""
