"""Supervisor trees, and the starting, sandboxing and reaping of operating-system processes."""
