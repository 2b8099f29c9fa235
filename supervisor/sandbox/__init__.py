"""Sandboxing of processes with bubblewrap."""
