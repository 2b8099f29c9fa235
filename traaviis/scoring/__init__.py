"""Verifiers, reward computation, and scoring of externally submitted candidates."""
