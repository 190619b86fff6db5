"""Gets the probe into a process, before and as the script imports torch."""
