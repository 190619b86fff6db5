"""Measures what each layer gives out, and looks for layers that let no gradient through."""
