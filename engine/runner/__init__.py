"""Child processes, transport, stepping, recording and history. Nothing here imports torch."""
