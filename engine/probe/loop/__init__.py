"""Checks that gather the evidence for the rules about the training loop."""
