"""The scenario API."""
