"""Checks each optimizer step against its oracle, and that its effect reaches the model."""
