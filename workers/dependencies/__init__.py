"""Install a commit's dependencies once, and provide them to worktrees and gate checkouts."""
