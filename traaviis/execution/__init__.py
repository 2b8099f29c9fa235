"""Command execution, working copies and git patches."""
