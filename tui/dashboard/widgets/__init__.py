"""The parts that panes are made of. They know nothing of a run."""
