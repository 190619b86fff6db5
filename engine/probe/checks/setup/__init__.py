"""Says what is being trained, how and on what: for the views, and for comparing two runs."""
