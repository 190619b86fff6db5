"""Runs inside the script's process, under a private alias: imports here are relative."""
