"""The runner and verifiers of TRAAVIIS 0.1.0.

Stored format: states, evidence and `reason` text are hashed into episode ids, so do not reword
them.
"""
