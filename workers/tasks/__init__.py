"""Task specifications, queries, views, budgets, prompts and verdicts."""
