"""Classify a test failure by its error type and message."""

import re

from travis.traaviis.verification.runners.results import FailureKind

_MISSING_NAME_ERROR_TYPES = frozenset(
    {"ImportError", "ModuleNotFoundError", "NameError", "ReferenceError", "FixtureLookupError"}
)
# These include assertions that only test whether a name exists.
_MISSING_NAME_PATTERN = re.compile(
    r"(?<!'NoneType' object )has no attribute|does not have the attribute|\bhasattr\("
    r"|unexpected keyword argument|positional arguments? but"
    r"|is not a (?:function|constructor)|does not provide an export|Cannot find (?:module|package)"
    r"|(?s:[\"']undefined[\"'].{0,40}[\"']function[\"']|[\"']function[\"'].{0,40}[\"']undefined[\"'])"
)
# pytest raises `Failed` from `pytest.fail` and `pytest.raises`.
_ASSERTION_ERROR_TYPES = frozenset({"AssertionError", "Failed"})


def classify_failure(error_type: str, message: str, is_load_error: bool) -> FailureKind:
    """Return the kind of a failure. `error_type` is the name of the exception's class."""
    if (
        is_load_error
        or error_type in _MISSING_NAME_ERROR_TYPES
        or _MISSING_NAME_PATTERN.search(message)
    ):
        return "missing_name"
    return "assertion" if error_type in _ASSERTION_ERROR_TYPES else "other"
