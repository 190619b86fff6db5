"""Compares the loss with what the best constant prediction would get on the same targets."""
