"""Which paths a task may change."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.workers.tasks.path_ownership import (
    find_overlapping_path,
    find_unowned_paths,
    format_ownership,
    normalize_owned_path,
)

PATHS = st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=3).map("/".join)


@pytest.mark.parametrize(("path", "expected"), [("./src/", "src"), ("a//b", "a/b"), (".", ".")])
def test_owned_path_is_normalized(path, expected):
    assert normalize_owned_path(path) == expected


@pytest.mark.parametrize("path", ["/etc", "../x", "a/../b", "", " ", "*.py", "a?", "a\\b", "a\nb"])
def test_invalid_owned_path_is_rejected(path):
    with pytest.raises(TravisError) as error_info:
        normalize_owned_path(path)
    assert error_info.value.code == ErrorCode.INVALID_REQUEST
    assert repr(path) in error_info.value.message


@pytest.mark.parametrize(
    ("ownership", "expected"),
    [
        ({"ownedPaths": ["."]}, []),
        ({"ownedPaths": []}, ["src/a", "src/key", "src2/a"]),
        ({"ownedPaths": ["./src/"]}, ["src2/a"]),
        ({"ownedPaths": ["src"], "forbiddenPaths": ["src/key"]}, ["src/key", "src2/a"]),
    ],
)
def test_ownership_matches_whole_path_components(ownership, expected):
    assert find_unowned_paths(ownership, ["src/a", "src/key", "src2/a"]) == expected


@given(PATHS, PATHS)
def test_paths_overlap_only_if_one_contains_the_other(first, second):
    outer, inner = sorted([first.split("/"), second.split("/")], key=len)
    expected = "/".join(inner) if inner[: len(outer)] == outer else None
    assert find_overlapping_path([first], [second]) == expected


@pytest.mark.parametrize(
    ("ownership", "expected"),
    [
        ({"ownedPaths": ["."]}, ""),
        ({"ownedPaths": []}, "Change no file."),
        ({"ownedPaths": ["a"], "forbiddenPaths": ["a/b"]}, "Change only: a. Do not change: a/b."),
    ],
)
def test_ownership_is_formatted_for_the_prompt(ownership, expected):
    assert format_ownership(ownership) == expected
