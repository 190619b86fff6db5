"""Talks to the runner: sends records, pauses and stops the script, and answers questions."""
