"""The selection and the forms of scripts/replay_commits.py."""

import importlib

import pytest

from support import REPOSITORY_ROOT, commit_files, make_repo

OLD_TEST = "def test_a():\n    assert calc.A == 1\n"
NEW_TEST = "def test_b():\n    assert calc.B == 2\n"


@pytest.fixture
def replay(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    return importlib.import_module("replay_commits")


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        (
            "test_calc.py",
            OLD_TEST,
            OLD_TEST + "    assert calc.B\n" + NEW_TEST,
            OLD_TEST + "def test_b():\n    pass\n",
        ),
        (
            "test/calc.js",
            "describe('a', () => { it('x', () => { a() }) })",
            "describe('b', () => { it('x', (done) => { b(done) }) })",
            "describe('b', () => { it('x', () => {}) })",
        ),
        ("test/calc.js", "", "it('x', makeTest(1))", "it('x', function () {})"),
        (
            "calc_test.go",
            "package calc\n",
            "package calc\nfunc TestB(t *testing.T) { B() }",
            "package calc\nfunc TestB(t *testing.T) {\n\tif false { B() }\n}",
        ),
    ],
)
def test_new_tests_become_no_ops_and_changed_tests_are_reverted(replay, path, old, new, expected):
    assert replay.empty_new_tests(path, old.encode(), new.encode()).decode() == expected


def test_only_a_commit_that_changes_code_and_adds_tests_is_selected(replay, tmp_path):
    repo = make_repo(tmp_path / "project", {"calc.py": "A = 0\n", "test_calc.py": ""})
    commit_files(repo, {"calc.py": "A = 0  # a comment\n", "test_calc.py": OLD_TEST})
    commit_files(repo, {"calc.py": "A = 1\n"})
    commit = commit_files(repo, {"calc.py": "A = 1\nB = 2\n", "test_calc.py": OLD_TEST + NEW_TEST})
    [change] = replay.select_changes(repo, "HEAD")
    assert change.commit == commit
    with replay.check_out_form(change, "code_dropped") as checkout:
        assert (checkout / "calc.py").read_text() == "A = 1\n"
        assert NEW_TEST in (checkout / "test_calc.py").read_text()
