"""Walks autograd graphs, and knows which line and module made each node."""
