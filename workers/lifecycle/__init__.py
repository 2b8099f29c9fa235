"""Start, find and stop worker and conductor processes."""
