"""Check that every error code is used in the source and documented in docs/troubleshooting.md."""

import fnmatch
import re

import pytest

from support import REPOSITORY_ROOT
from travis.error_codes import ErrorCode
from travis.traaviis.refusal_codes import RefusalCode

PAGE_TEXT = (REPOSITORY_ROOT / "docs/troubleshooting.md").read_text()
SOURCE_DIRECTORIES = ("actors", "mailbox", "supervisor", "traaviis", "travis", "ui", "workers")


@pytest.fixture(scope="module")
def source_text():
    paths = (path for name in SOURCE_DIRECTORIES for path in (REPOSITORY_ROOT / name).rglob("*.py"))
    return "\n".join(path.read_text() for path in paths)


def test_each_error_code_has_one_row_with_cause_and_next_step():
    documented_codes = re.findall(r"(?m)^\| `([a-z_]+)` \| \S.* \| \S.* \|$", PAGE_TEXT)
    assert sorted(documented_codes) == sorted(ErrorCode)


def test_refusal_families_match_refusal_codes():
    first_cells = re.findall(r"(?m)^\| (.*?) \|", PAGE_TEXT.partition("\n## `trvs` refusal")[2])
    patterns = re.findall(r"`([A-Z_*]+)`", " ".join(first_cells))
    matches = {pattern: fnmatch.filter(RefusalCode, pattern) for pattern in patterns}
    assert [pattern for pattern, codes in matches.items() if not codes] == []
    assert {code for codes in matches.values() for code in codes} == set(RefusalCode)


def test_every_error_code_is_raised(source_text):
    # A code counts if a call receives it together with a message. A comparison, a mapping key
    # and a tuple of codes that a handler catches do not count.
    raised_names = re.findall(r"[(,]\s*ErrorCode\.(\w+),\s*(?![\s)]|ErrorCode\.)", source_text)
    assert set(ErrorCode.__members__) - set(raised_names) == set()


def test_every_refusal_code_is_referenced(source_text):
    referenced_names = re.findall(r"\bRefusalCode\.(\w+)", source_text)
    assert set(RefusalCode.__members__) - set(referenced_names) == set()
