"""Collect each test case's result from a check command, and run a selection of its tests.

`instrumentation` installs the scripts in `hooks` through environment variables, so they reach a
test runner behind make, tox or a wrapper script. `reports` parses what they write into the types
of `results`. `evaluation` decides whether a run passed.
"""
