"""Subprocesses of an agent: shell jobs, tool servers and their sandbox."""
