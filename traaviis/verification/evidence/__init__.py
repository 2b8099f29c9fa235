"""Pure functions with which the gate plans its experiments and interprets their results.

- `file_changes`: the types for a commit's files and for an experiment's tree
- `roles`, `manifests`, `subjects`: which changed files are product code, tests or something else
- `test_edits`: how a change affects a file's test definitions
- `trees`: the tree of each experiment
- `comparison`: which tests are missing from a run, and which are evidence
- `hunks`: diffs, and the application of single hunks
"""
