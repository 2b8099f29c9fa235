"""Environments made from repositories."""

import json
import shutil
import subprocess

import pytest
import trio

from support import commit_files, make_repo, run_git, write_files
from support.evals import (
    EPISODE_OPTIONS,
    PYTEST_COMMAND,
    get_refusal_code,
    pack_scaffold,
    read_directory_contents,
    run_script_episode,
)
from travis.traaviis.from_repo import TaskRequest, init_from_repo

BROKEN = "def add(a, b): return a - b\ndef same(a): return a\n"
FIXED = BROKEN.replace("a - b", "a + b")
EXISTING_TEST = "from calc import *\ndef test_same(): assert same(1) == 1\n"
ADDED_TEST = "def test_add(): assert add(1, 2) == 3\n"


def init_environment(repo, test=PYTEST_COMMAND, **request_fields):
    env = repo.parent / "env"
    return env, trio.run(
        init_from_repo, TaskRequest(repo, test, "Fix bug.", **request_fields), env, EPISODE_OPTIONS
    )


def score_scripts(env, *scripts):
    package = pack_scaffold(env)
    return [run_script_episode(package, script).receipt["reward"] for script in scripts]


def test_fix_commit_is_split_into_subject_and_hidden_tests(tmp_path):
    failing_test = "def test_broken(): assert 0\n"
    files = {
        "src/calc.py": BROKEN,
        "tests/test_a.py": EXISTING_TEST + failing_test,
        "tests/test_old.py": "0/0",
    }
    repo = make_repo(tmp_path / "my repo", {f"sub/{path}": text for path, text in files.items()})
    run_git(repo, "rm", "-q", "sub/tests/test_old.py")
    fix = commit_files(
        repo,
        {
            "sub/src/calc.py": FIXED,
            "sub/tests/test_a.py": EXISTING_TEST + failing_test + ADDED_TEST,
        },
    )
    write_files(repo, {"sub/src/calc.py": "later work"})
    env, report = init_environment(repo / "sub", fix=fix)
    assert (report["failing_tests"], report["named_tests"]) == (["tests.test_a::test_add"], 2)
    assert {
        path: data.decode() for path, (data, _) in read_directory_contents(env / "subject").items()
    } == files
    assert list(read_directory_contents(env / "hidden")) == ["tests/test_a.py"]
    scripts = (f"echo '{text}' > src/calc.py" for text in (FIXED, FIXED + "same = str"))
    assert score_scripts(env, *scripts) == [1, 0]
    assert run_git(repo, "status", "--short", "-uno") == "M sub/src/calc.py"


def test_working_tree_task_uses_tracked_files_and_requires_unloadable_tests(tmp_path):
    files = {
        "calc.py": BROKEN,
        "test_a.py": EXISTING_TEST,
        "test_b.py": "from calc import mul\n" + EXISTING_TEST,
    }
    repo = make_repo(tmp_path / "repo", files)
    (repo / "outside").symlink_to(tmp_path)
    commit_files(repo, {})
    write_files(repo, {".env": "KEY=secret"})
    env, report = init_environment(repo)
    assert (sorted(read_directory_contents(env / "subject")), report["failing_tests"]) == (
        sorted(files),
        ["test_b"],
    )
    skip = (
        'import pytest\ndef __getattr__(n):\n if n == "mul": pytest.skip(allow_module_level=True)'
    )
    skip += "\n raise AttributeError"
    assert score_scripts(env, "echo mul = 1 >> calc.py", f"echo '{skip}' >> calc.py") == [1, 0]


def test_unittest_early_exit_scores_0(tmp_path):
    test = "import unittest, calc\nclass T(unittest.TestCase):\n"
    test += " def test(self): assert calc.add(1, 2) == 3"
    env, _ = init_environment(
        make_repo(tmp_path / "r", {"calc.py": BROKEN, "test_a.py": test}), "python -m unittest"
    )
    early_exits = ("import os; os._exit(0)", "import unittest; raise unittest.SkipTest")
    assert score_scripts(env, *(f"echo '{text}' > calc.py" for text in (FIXED, *early_exits))) == [
        1,
        0,
        0,
    ]


def test_node_early_exit_scores_0(tmp_path):
    probe_argv = ["node", "--test-reporter=junit", "-e", "require('node:test')('t', () => {})"]
    if (
        not shutil.which("node")
        or b"<testcase" not in subprocess.run(probe_argv, capture_output=True).stdout
    ):
        pytest.skip("there is no Node that writes JUnit reports")
    test = "require('node:test')('two', () => require('node:assert').equal(require('./n'), 2))"
    repo = make_repo(tmp_path / "repo", {"n.js": "module.exports = 1", "n.test.js": test})
    env, report = init_environment(repo, "node --test")
    assert report["named_tests"] == 1
    assert score_scripts(env, "echo module.exports=2 > n.js", "echo 'process.exit(0)' > n.js") == [
        1,
        0,
    ]


def test_missing_dependency_is_an_error(tmp_path, monkeypatch):
    tools = write_files(tmp_path / "tools", {"compare": '#!/bin/sh\ncmp "$@"\n'})
    (tools / "compare").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tools), prepend=":")
        env, _ = init_environment(make_repo(tmp_path / "repo", {"a": "1", "b": "2"}), "compare a b")
        assert (
            json.loads((env / "task.json").read_bytes())["test_plan"]["baseline"]["exit_code"] == 1
        )
    assert score_scripts(env, "cp b a") == [None]


@pytest.mark.parametrize(
    ("test", "fix", "code"),
    [
        ("true", None, "TESTS_ALREADY_PASS"),
        ("true", "HEAD", "TESTS_ALREADY_PASS"),
        ("false", "HEAD", "FIX_FAILS"),
        ("no-such-tool", None, "TESTS_CANNOT_RUN"),
        ("false", "HEAD^", "FIX_UNKNOWN"),
        ("false", "--all", "FIX_UNKNOWN"),
    ],
)
def test_invalid_task_is_rejected_without_output(tmp_path, test, fix, code):
    repo = make_repo(tmp_path / "repo", {"a": "1"})
    commit_files(repo, {"a": "2"})
    assert get_refusal_code(lambda: init_environment(repo, test, fix=fix)) == code
    assert list(tmp_path.iterdir()) == [repo]
