import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from travis.traaviis.verification.shell_parser import Invocation, find_invocations


def parse_command(command, files=None):
    contents = {path: text.encode() for path, text in (files or {}).items()}
    return find_invocations([command], contents.get)


def list_programs(command, files=None):
    return [invocation.program for invocation in parse_command(command, files)]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", []),
        ("a && b || c; d | e & (f)", ["a", "b", "c", "d", "e", "f"]),
        ("echo 'a; b' # c", ["echo"]),
        ("CI=1 timeout 5s env -u HOME /usr/bin/pytest", ["pytest"]),
        ("uv run --with rich pytest", ["pytest"]),
        ("python3.15 -X dev -m coverage run -m pytest", ["pytest"]),
        ("bash -ec 'ruff check && mypy'", ["bash", "ruff", "mypy"]),
        ("pytest \\\n  tests", ["pytest"]),
        ("echo 'unclosed", ["echo"]),
    ],
)
def test_command_is_split_into_programs(command, expected):
    assert list_programs(command) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("./check.sh", "check.sh"),
        ("python -W error tools/check.py", "tools/check.py"),
        ("python -m tools.check", "tools/check.py"),
        ("cd a && cd ../b && node run.js", "b/run.js"),
        ("cd a && cd $ROOT && sh run.sh", "run.sh"),
        ("python -c 'import a'", None),
        ("node --test a.js", None),
    ],
)
def test_script_path_is_relative_to_project_root(command, expected):
    assert parse_command(command)[0].script == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [("a | b", True), ("a > out", True), ("b $(a)", True), ("a || b", False), ("b | a", False)],
)
def test_consumed_output_is_detected(command, expected):
    by_program = {invocation.program: invocation for invocation in parse_command(command)}
    assert by_program["a"].is_output_consumed == expected


@pytest.mark.parametrize("command", ["ruff --config a=b", "ruff --config=a=b"])
def test_option_value_is_read_in_both_forms(command):
    assert parse_command(command)[0].get_option_value("--config") == "a=b"


def test_makefile_recipe_runs_in_its_directory():
    invocations = parse_command("make -C lib", {"lib/Makefile": "test:\n\t@pytest -q\n"})
    assert invocations[1:] == [Invocation("pytest", ("-q",), "lib", None, False)]


def test_package_script_includes_its_hooks():
    scripts = {"pretest": "tsc", "test": "jest", "build": "vite"}
    files = {"package.json": json.dumps({"scripts": scripts})}
    assert sorted(list_programs("npm t", files)) == ["jest", "npm", "tsc"]


@pytest.mark.parametrize("text", ["{", "[]", '{"scripts": 1}', "[" * 10_000], ids=range(4))
def test_invalid_package_json_is_ignored(text):
    assert list_programs("npm test", {"package.json": text}) == ["npm"]


@pytest.mark.parametrize(("interpreter", "expected"), [("bash", True), ("python", False)])
def test_only_shell_scripts_are_followed(interpreter, expected):
    files = {"run": f"#!/usr/bin/env {interpreter}\npytest\n"}
    assert ("pytest" in list_programs("./run", files)) == expected


def test_recursive_script_is_parsed_once():
    assert list_programs("sh a.sh", {"a.sh": "pytest; sh a.sh"}).count("pytest") == 1


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.text("ab -=é'\"\\;|#", max_size=6).map("x".__add__), max_size=5))
def test_quoted_arguments_round_trip(args):
    expected = Invocation("pytest", tuple(args), ".", None, False)
    assert parse_command(shlex.join(["pytest", *args])) == [expected]


_FRAGMENTS = [*"'\"\\\n ;|&()$>#=\0", "$(", "cd ", "sh ", "-c ", "-m ", "make ", "npm t", "./a.sh"]


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.sampled_from(_FRAGMENTS), max_size=20).map("".join))
def test_malformed_line_does_not_hide_earlier_commands(text):
    files = dict.fromkeys(["a.sh", "Makefile", "package.json"], text)
    assert "pytest" in list_programs(f"pytest\n{text}", files)
