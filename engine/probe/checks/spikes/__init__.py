"""Marks the steps whose loss or gradient norm jumps, and says which rows and layer gave that."""
