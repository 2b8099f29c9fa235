"""Opt-in memory: facts that are stored and recalled only by explicit tool calls."""
