"""Install the hooks that make test runners report their results and apply a selection."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from travis.traaviis.verification import junit
from travis.traaviis.verification.runners.results import TestSelector
from travis.traaviis.verification.shell_parser import Invocation

# Coverage tools for JavaScript omit the files under a node_modules directory.
_HOOKS_PATH = "node_modules/travis234-hooks"
EVENTS_DIRECTORY_NAME = "events"
_HOOK_SOURCE_DIRECTORY = Path(__file__).with_name("hooks")
_JAVASCRIPT_PATH_PATTERN = re.compile(r"\.[cm]?[jt]sx?$")
_WRAPPER_HEADER = """#!/bin/sh
search_path=
remaining_path=$PATH:
while [ -n "$remaining_path" ]; do
  entry=${{remaining_path%%:*}}
  remaining_path=${{remaining_path#*:}}
  [ "$entry" = {directory} ] || search_path=$search_path:$entry
done
PATH=${{search_path#:}}
"""
_TEST_COMMAND_WRAPPER = """case " $* " in *" test "* | *" t "*)
  if [ -z "$TRAVIS234_INSIDE_TEST_RUN" ] && [ -x {python} ]; then
    exec {python} -ESB {hooks}/{program}_wrapper.py {program} "$@"
  fi
esac
exec {program} "$@"
"""
# This restores the hooks after a Makefile or a script has replaced PYTHONPATH.
_PYTHON_WRAPPER = """case $TRAVIS234_INSIDE_TEST_RUN:$PYTHONPATH: in
  [0-9]* | *:{hooks}/python:*) ;;
  *) export PYTHONPATH={hooks}/python"${{PYTHONPATH:+:$PYTHONPATH}}"
esac
exec {program} "$@"
"""
_WRAPPER_TEMPLATES = {
    "go": _TEST_COMMAND_WRAPPER,
    "cargo": _TEST_COMMAND_WRAPPER,
    "python": _PYTHON_WRAPPER,
    "python3": _PYTHON_WRAPPER,
}
# Without the first, one file that cannot be imported hides the results of all the others. Without
# the second, a JUnit report omits each test's file.
_PYTEST_OPTIONS = "--continue-on-collection-errors --override-ini=junit_family=xunit1"
# tox removes every variable that its configuration does not list.
_TOX_PASSED_VARIABLES = ("PYTHONPATH", "PYTEST_ADDOPTS", "NODE_OPTIONS", "TRAVIS234_*")
_TOX_SECTIONS = ("testenv", "env_run_base", "tool.tox.env_run_base")


def instrument_runners(
    report_directory: Path,
    checkout_directory: Path,
    env: Mapping[str, str],
    invocations: Sequence[Invocation] = (),
    selection: Sequence[TestSelector] | None = None,
) -> dict[str, str]:
    """Install the hooks in the empty `report_directory`, and return `env` with them enabled.

    Runners that a command starts with that environment run only `selection`, unless it is None.
    `invocations` are the programs that the command is known to start.
    """
    hooks_directory = report_directory / _HOOKS_PATH
    ignore_patterns = shutil.ignore_patterns("__init__.py", "__pycache__")
    shutil.copytree(_HOOK_SOURCE_DIRECTORY, hooks_directory, ignore=ignore_patterns)
    (report_directory / EVENTS_DIRECTORY_NAME).mkdir()
    root = checkout_directory.resolve()
    name_pattern = _build_javascript_name_pattern(selection or ())
    node_options = f"--require={_quote_node_option(str(hooks_directory / 'node_preload.cjs'))}"
    if name_pattern:
        node_options += f" --test-name-pattern={_quote_node_option(name_pattern)}"
    config = {
        "root": str(root),
        "events": str(report_directory / EVENTS_DIRECTORY_NAME),
        "selection": None if selection is None else _group_selection(root, selection),
        "namePattern": name_pattern,
        "nodeOptions": node_options,
    }
    (hooks_directory / "config.json").write_text(json.dumps(config))

    # A JUnit report covers other runners, and a pytest whose PYTHONPATH was replaced.
    env = junit.build_report_environment(report_directory, env, exclude_node(invocations))
    env.pop("TRAVIS234_INSIDE_TEST_RUN", None)
    tox_overrides = (
        f"{section}.pass_env+={name}" for section in _TOX_SECTIONS for name in _TOX_PASSED_VARIABLES
    )
    return env | {
        "PYTHONPATH": _join(os.pathsep, str(hooks_directory / "python"), env.get("PYTHONPATH")),
        "PYTEST_ADDOPTS": f"{env['PYTEST_ADDOPTS']} {_PYTEST_OPTIONS}",
        "NODE_OPTIONS": _join(" ", env.get("NODE_OPTIONS"), node_options),
        "TOX_OVERRIDE": _join(";", env.get("TOX_OVERRIDE"), *tox_overrides),
        "PATH": _install_wrappers(hooks_directory, env.get("PATH", os.defpath)),
    }


def exclude_node(invocations: Sequence[Invocation]) -> list[Invocation]:
    """Return `invocations` without Node's test runner, which needs no JUnit report."""
    return [call for call in invocations if call.program != "node" or "--test" not in call.args]


def _join(separator: str, *values: str | None) -> str:
    return separator.join(filter(None, values))


def _group_selection(root: Path, selection: Sequence[TestSelector]) -> dict[str, list[str] | None]:
    names_by_path: dict[str, list[str] | None] = {}
    for selector in selection:
        path = str(root / selector.file)
        if not selector.name:
            names_by_path[path] = None
        elif (names := names_by_path.setdefault(path, [])) is not None:
            names.append(selector.name)
    return names_by_path


def _build_javascript_name_pattern(selection: Sequence[TestSelector]) -> str | None:
    """Return a regular expression for the selected titles, or None to run entire files."""
    names = [s.name for s in selection if _JAVASCRIPT_PATH_PATTERN.search(s.file)]
    titles = sorted({name for name in names if name})
    # A title with a placeholder differs from the name that the runner reports.
    if not all(names) or any(re.search(r"[%$\\\0\n]", title) for title in titles):
        return None
    pattern = "|".join(re.sub(r"[^\w ]", _escape_character, title.strip()) for title in titles)
    return f"(?:{pattern})" if 0 < len(pattern) < 20_000 else None


def _escape_character(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}" if match[0].isascii() else match[0]


def _quote_node_option(value: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _install_wrappers(hooks_directory: Path, search_path: str) -> str:
    """Write a wrapper for each installed program that has one, and return the new PATH."""
    directories = []
    for program, template in _WRAPPER_TEMPLATES.items():
        if not shutil.which(program, path=search_path):
            continue
        # A wrapper removes its own directory from PATH, so the directories are separate.
        directory = hooks_directory / "bin" / program
        directory.mkdir(parents=True)
        variables = {
            "program": program,
            "directory": str(directory),
            "hooks": str(hooks_directory),
            "python": os.path.realpath(sys.executable),
        }
        quoted_variables = {name: shlex.quote(value) for name, value in variables.items()}
        script = (_WRAPPER_HEADER + template).format_map(quoted_variables)
        (directory / program).write_text(script)
        (directory / program).chmod(0o755)
        directories.append(str(directory))
    return _join(os.pathsep, *directories, search_path)
