"""Git operations for workers and the gate: commits, merges, worktrees and scratch clones."""
