"""Follows the training loop, measures it, and turns it into the events that checks get."""
