"""Compares the loss with what the best constant prediction would get on the same targets."""

from .check import ConstantLossCheck

__all__ = ["ConstantLossCheck"]
