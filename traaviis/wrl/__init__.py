"""Compile WRL source text to the artifact that its `sem-` id hashes. Worlds are never executed.

Stored format: the identity verifier copies this package's error messages into hashed evidence, so
do not reword them.
"""
