"""The `tui` command. It never imports torch, and nothing in it is a public Python API."""
