"""Hooks that approve tool calls, detect loops and check for pending work."""
