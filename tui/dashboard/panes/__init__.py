"""What the dashboard shows of a run: one pane a file."""
