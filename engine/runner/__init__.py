"""A run's processes, signals, transport, stepping and viewers. Nothing here imports torch."""
