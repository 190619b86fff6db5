"""Recognises evaluation passes, and gathers what the rules on them judge."""
