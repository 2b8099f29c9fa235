"""The strict profile: a normal git checkout, protected tests, and a sandbox."""
