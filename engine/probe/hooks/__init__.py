"""Notices the script's calls of torch, and passes each on to `training`."""
