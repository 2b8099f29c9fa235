"""Batch specs, plans, result storage, statistics and JSON reports."""
