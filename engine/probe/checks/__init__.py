"""Each check gathers the evidence for a rule or a pane. None imports another."""
