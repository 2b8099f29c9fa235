"""Decide by experiment why checks pass, for the gate and for the strict profile's grader.

Each of them supplies only a `TreeRunner`, which runs the checks on a variant of the change.

- `experiments`: the results of runs, and the cache of a change's experiments
- `attribution`: whether the product change alone makes a check pass, and if not, which hunk does
- `proof`: the tests and checks that fail without the product change
- `verdict`: the status and the reason that follow from both
"""
