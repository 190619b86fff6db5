"""Output formats. Each is a sink: it takes a run's records, one at a time."""
