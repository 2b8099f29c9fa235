"""Scripts that run inside a check's processes. They are copied to a directory, never imported.

Each reads `config.json` in that directory:

    root        the absolute path of the checkout
    events      the directory for event files
    selection   null, or a map from an absolute path to test names (null for all of its tests)

Each writes its own JSON Lines file of events, which `reports` parses: `start`, one `case` for each
result, and `end`. A runner sets TRAVIS234_INSIDE_TEST_RUN for its descendants, so a runner that a
test starts is neither reported nor filtered.
"""
