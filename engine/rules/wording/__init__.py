"""The sentences of findings that have many."""
