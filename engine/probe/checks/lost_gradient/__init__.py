"""Evidence for `lost-gradient`."""
