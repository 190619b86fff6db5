"""Says what is being trained, and on what."""
