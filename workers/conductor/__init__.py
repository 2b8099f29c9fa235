"""The conductor: the per-run scheduler process."""
